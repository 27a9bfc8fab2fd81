"""Dense blocks beside their peers."""

from functools import partial

from benchmarks.harness import Case, peaks_mib
from benchmarks.tables import ENGINES, Table, backend_for, mebibytes, race

MODES = ("plain", "lean", "fast")


def densenet(kind: str, **options: object) -> Case:
    return Case("benchmarks.dense_torch:training_step", {"kind": kind, **options})


def in_torch() -> Table:
    cases = {
        "plain": densenet("plain"),
        "lean": densenet("lean"),
        "fast": densenet("fast"),
        "`memory_efficient`": densenet("memory_efficient"),
        "`checkpoint`": densenet("checkpoint"),
        "`torch.compile`": densenet("plain", memory_budget=1.0),
        "`torch.compile`, budget 0.2": densenet("plain", memory_budget=0.2),
        "lean, compiled": densenet("lean", memory_budget=1.0),
        "plain, channels-first": densenet("plain", channels_last=False),
        "lean, channels-first": densenet("lean", channels_last=False),
    }
    return race("DenseNet-BC-100, batch 32 of 32x32, torch", cases, rounds=15)


def threads() -> Table:
    cases = {kind: densenet(kind) for kind in MODES}
    return race("DenseNet-BC-100 on two threads", cases, rounds=21, threads=2)


def small() -> Table:
    cases = {kind: densenet(kind, batch=2, size=8) for kind in MODES}
    return race("DenseNet-BC-100, batch 2 of 8x8", cases, rounds=101)


def depth() -> Table:
    depths, batch = (160, 16), 16
    cases = {
        f"{kind} {layers}": Case(
            "benchmarks.dense_torch:block_step", {"kind": kind, "layers": layers, "batch": batch}
        )
        for layers in depths
        for kind in ("lean", "checkpoint")
    }
    peaks, rows = peaks_mib(cases), []
    for layers in sorted(depths):
        output = batch * (24 + 12 * layers) * 32 * 32 * 4 / 2**20
        lean, peer = peaks[f"lean {layers}"], peaks[f"checkpoint {layers}"]
        cells = [f"{output:.1f}", mebibytes(lean), f"{lean / output:.1f}x", mebibytes(peer)]
        rows.append([str(layers), *cells])
    columns = ["Layers", "Output MiB", "Lean MiB", "Over the output", "`checkpoint` MiB"]
    return Table("One block at ten times the depth, torch", columns, rows)


def in_keras(engine: str) -> Table:
    kinds = {"plain": "plain", "`keras.remat`": "remat", "lean": "lean", "fast": "fast"}
    cases = {
        name: Case("benchmarks.dense_keras:block_step", {"kind": kind, "engine": engine})
        for name, kind in kinds.items()
    }
    title = f"One dense block, Keras on {ENGINES[engine]}"
    return race(title, cases, rounds=9 if engine == "graph" else 5, env=backend_for(engine))


TABLES = {
    "torch": in_torch,
    "threads": threads,
    "small": small,
    "depth": depth,
    **{f"keras-{engine}": partial(in_keras, engine) for engine in ENGINES},
}
