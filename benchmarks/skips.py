"""Skip graphs and skip concatenation beside the loops that they replace."""

from functools import partial

from benchmarks.harness import Case, peaks_mib
from benchmarks.tables import ENGINES, ON_TENSORFLOW, Table, mebibytes, race

STAGES = [(32, 1)] * 3 + [(64, 2)] * 3 + [(128, 4)] * 4  # (width, stride) of each node
CHAIN = "A chain of 16 convolutions with a result of 64 MiB"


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
        "`torch.compile`": graph(way="loop", memory_budget=1.0),
        "`torch.compile`, budget 0.2": graph(way="loop", memory_budget=0.2),
        "lean": graph(way="lean"),
        "lean, channels-last": graph(way="lean", channels_last=True),
        "fast": graph(way="fast"),
    }
    return race(f"Ten nodes and 45 gated skips, {pool} pooling, torch", cases, rounds=9)


def keras_graph(engine: str, pool: str) -> Table:
    ways = {"plain": "loop", "`keras.remat`": "remat", "lean": "lean", "fast": "fast"}
    cases = {
        name: in_keras("graph", way=way, runtime=engine, pool=pool) for name, way in ways.items()
    }
    title = f"Ten nodes and 45 gated skips, {pool} pooling, Keras on {ENGINES[engine]}"
    return race(title, cases, rounds=5, env=ON_TENSORFLOW)


def torch_chain(task: str) -> Table:
    ways = {"pairwise `cat`": "pairwise", "a list and one `cat`": "one cat", "lean": "lean"}
    cases = {name: in_torch("chain", way=way, task=task) for name, way in ways.items()}
    return race(f"{CHAIN}, {task}, torch", cases, rounds=9)


def keras_chain(task: str) -> Table:
    cases = {
        f"{way}, {engine}": in_keras("chain", way=way, runtime=engine, task=task)
        for engine in ("graph", "eager")
        for way in ("pairwise", "lean")
    }
    return race(f"{CHAIN}, {task}, Keras on TensorFlow", cases, rounds=5, env=ON_TENSORFLOW)


def branches() -> Table:
    orders = {"as declared": "declared", "the default": "auto", "the best, by hand": "best"}
    peaks = peaks_mib({name: in_torch("branches", order=order) for name, order in orders.items()})
    rows = [[name, f"{peak:.1f}"] for name, peak in peaks.items()]
    title = "Inference on 16 branches, each wide and then narrow, torch"
    return Table(title, ["Order", "Peak MiB"], rows)


def growth() -> Table:
    rows = []
    for count in (10, 40):
        graph = partial(in_torch, "graph", stages=[(32, 1)] * count, side=32)
        peaks = peaks_mib({way: graph(way=way) for way in ("loop", "lean")})
        rows.append([str(count), str(count * (count - 1) // 2), *map(mebibytes, peaks.values())])
    columns = ["Nodes", "Edges", "Plain MiB", "Lean MiB"]
    return Table("All to all at width 32 and 32x32, torch", columns, rows)


TABLES = {
    "torch": partial(torch_graph, "average"),
    "torch-max": partial(torch_graph, "max"),
    "keras-graph": partial(keras_graph, "graph", "average"),
    "keras-xla": partial(keras_graph, "xla", "average"),
    "keras-max": partial(keras_graph, "graph", "max"),
    "growth": growth,
    "branches": branches,
    "chain": partial(torch_chain, "forward"),
    "chain-training": partial(torch_chain, "training"),
    "chain-keras": partial(keras_chain, "forward"),
}
