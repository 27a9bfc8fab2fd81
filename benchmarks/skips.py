"""Skip graphs and skip concatenation beside the loops that they replace."""

from functools import partial

from benchmarks.harness import Case
from benchmarks.tables import COMPILED_PEER, ON_TENSORFLOW, Table, race

STAGES = [(32, 1)] * 3 + [(64, 2)] * 3 + [(128, 4)] * 4  # (width, stride) of each node


def in_torch(builder: str, **options: object) -> Case:
    return Case(f"benchmarks.skips_torch:{builder}", options)


def in_keras(builder: str, **options: object) -> Case:
    return Case(f"benchmarks.skips_keras:{builder}", options)


def torch_graph(pool: str) -> Table:
    graph = partial(in_torch, "graph", pool=pool)
    cases = {
        "plain": graph(way="loop"),
        "plain, channels-last": graph(way="loop", channels_last=True),
        "`checkpoint`": graph(way="checkpoint"),
        "lean": graph(way="lean"),
        "fast": graph(way="fast"),
    }
    if pool == "average":
        cases[COMPILED_PEER] = graph(way="checkpoint", compiles=True)
    return race(f"Skip graph with {pool} pooling, torch", cases, rounds=7)


def keras_graph() -> Table:
    ways = {"plain": "loop", "`keras.remat`": "remat", "lean": "lean"}
    cases = {name: in_keras("graph", way=way) for name, way in ways.items()}
    return race("Skip graph with average pooling, TensorFlow graph", cases, env=ON_TENSORFLOW)


def torch_chain() -> Table:
    ways = {"plain": "pairwise", "a list and one `cat`": "one cat", "lean": "lean"}
    cases = {name: in_torch("chain", way=way, task="training") for name, way in ways.items()}
    return race("A chain of 16 convolutions, torch", cases)


TABLES = {
    "torch": partial(torch_graph, "average"),
    "torch-max": partial(torch_graph, "max"),
    "keras-graph": keras_graph,
    "chain": torch_chain,
}
