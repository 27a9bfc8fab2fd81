"""Dense blocks beside their peers."""

from functools import partial

from benchmarks.harness import Case
from benchmarks.tables import COMPILED_PEER, ENGINES, Table, backend_for, race

MODES = ("plain", "lean", "fast")
TITLE = "DenseNet-BC-100, batch 32 of 32x32"


def densenet(kind: str, **options: object) -> Case:
    return Case("benchmarks.dense_torch:training_step", {"kind": kind, **options})


def in_torch() -> Table:
    cases = {kind: densenet(kind) for kind in MODES}
    cases |= {f"`{kind}`": densenet(kind) for kind in ("checkpoint", "memory_efficient")}
    cases[COMPILED_PEER] = densenet("checkpoint", compiles=True)
    return race(TITLE, cases, rounds=11)


def variant(title: str, rounds: int, threads: int = 1, **options: object) -> Table:
    cases = {kind: densenet(kind, **options) for kind in MODES}
    return race(title, cases, rounds=rounds, threads=threads)


def in_keras(engine: str) -> Table:
    kinds = {"plain": "plain", "`keras.remat`": "remat", "lean": "lean", "fast": "fast"}
    cases = {
        name: Case("benchmarks.dense_keras:block_step", {"kind": kind, "engine": engine})
        for name, kind in kinds.items()
    }
    return race(f"One dense block, {ENGINES[engine]}", cases, env=backend_for(engine))


TABLES = {
    "torch": in_torch,
    "threads": partial(variant, f"{TITLE}, two threads", 11, threads=2),
    "small": partial(variant, "DenseNet-BC-100, batch 2 of 8x8", 51, batch=2, size=8),
    **{f"keras-{engine}": partial(in_keras, engine) for engine in ("graph", "xla", "eager")},
}
