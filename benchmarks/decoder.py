"""The decoder and `StepBuffer` beside their plain and hand-built peers."""

import os
from functools import partial

from benchmarks.harness import Case, peaks_mib, step_seconds
from benchmarks.tables import ENGINES, ON_TENSORFLOW, Table, race

TORCH, KERAS = "benchmarks.decoder_torch", "benchmarks.decoder_keras"
BATCH, STEPS, CLASSES = 32, 400, 8000
LOSS = f"A decoder's loss over {STEPS} steps"


def in_torch() -> Table:
    methods = {
        "plain": {"method": "stack"},
        "hand-built": {"method": "hand-built"},
        "hand-built, compiled step": {"method": "hand-built", "compile_step": True},
        "lean": {"method": "lean"},
        "lean, compiled step": {"method": "lean", "compile_step": True},
        "fast": {"method": "fast"},
    }
    cases = {name: Case(f"{TORCH}:loss", options) for name, options in methods.items()}
    return race(f"{LOSS}, torch", cases, rounds=5)


def in_keras(engine: str) -> Table:
    cases = {
        name: Case(f"{KERAS}:loss", {"method": method, "xla": engine == "xla"})
        for name, method in {"plain": "loop", "lean": "lean"}.items()
    }
    return race(f"{LOSS}, Keras on {ENGINES[engine]}", cases, rounds=3, env=ON_TENSORFLOW)


def logits() -> Table:
    size, rows = BATCH * STEPS * CLASSES * 4 / 2**20, []
    for name, method in {"plain": "stack", "lean": "lean"}.items():
        cases = {
            str(backward): Case(f"{TORCH}:outputs", {"method": method, "backward": backward})
            for backward in (False, True)
        }
        rows.append([name, *(f"{peak / size:.2f}x" for peak in peaks_mib(cases).values())])
    title = f"Returning the logits: the peak over their {size:.0f} MiB, torch"
    return Table(title, ["", "Without gradients", "Through backward"], rows)


def buffer() -> Table:
    lengths = [100, 300, 1000]

    def rows(builder: str, rivals: dict[str, dict], rounds: int, steps=lengths) -> list[list[str]]:
        cases = {
            f"{name} {length}": Case(builder, {**options, "steps": length})
            for length in steps
            for name, options in rivals.items()
        }
        seconds = step_seconds(cases, rounds=rounds, env=ON_TENSORFLOW)
        cells = {name: f"{taken * 1000:.1f}" for name, taken in seconds.items()}
        return [[name, *(cells.get(f"{name} {n}", "") for n in lengths)] for name in rivals]

    backward = partial(rows, f"{TORCH}:buffer_backward")
    linear = {
        "torch backward: `stack`": {"method": "stack"},
        "torch backward: `StepBuffer`": {"method": "buffer"},
    }
    quadratic = {"torch backward: `out[:, t] = x`": {"method": "assign"}}
    both_passes = {
        f"{engine}, both passes: `{method}`": {"method": method, "engine": engine}
        for engine in ("graph", "XLA")
        for method in ("TensorArray", "StepBuffer")
    }
    found = backward(linear, 15) + backward(quadratic, 1, lengths[:1])
    found += rows(f"{KERAS}:buffer_pass", both_passes, 3)
    columns = ["", *(f"{length} steps" for length in lengths)]
    return Table("Milliseconds for steps of 32 x 2000", columns, found)


def tracing() -> Table:
    os.environ.update(ON_TENSORFLOW)
    from benchmarks.decoder_keras import tracing_seconds

    tracing_seconds(4)  # imports, and AutoGraph's cache
    rows = [[str(steps), f"{tracing_seconds(steps):.1f}"] for steps in (40, 400, 4000)]
    return Table("Tracing the lean loss and its gradients", ["Steps", "CPU seconds"], rows)


TABLES = {
    "torch": in_torch,
    "keras-graph": partial(in_keras, "graph"),
    "keras-xla": partial(in_keras, "xla"),
    "logits": logits,
    "buffer": buffer,
    "tracing": tracing,
}
