"""The decoder and `StepBuffer` beside their plain and hand-built peers.

python -m benchmarks.decoder [loss] [outputs] [buffer] [keras] [tracing] [--steps N]
"""

import argparse
import os

from benchmarks.harness import Case, compare, peak_mib, step_seconds

TORCH, KERAS = "benchmarks.decoder_torch", "benchmarks.decoder_keras"
ON_TENSORFLOW = {"KERAS_BACKEND": "tensorflow"}
BATCH, CLASSES = 32, 8000


def loss(steps: int) -> None:
    methods = {
        "List and `stack`": "stack",
        "`checkpoint` every 20 steps, `F.linear_cross_entropy`": "hand-built",
        "`Decoder`, lean": "lean",
        "`Decoder`, fast": "fast",
    }
    cases = {
        name: Case(f"{TORCH}:loss", {"method": method, "steps": steps})
        for name, method in methods.items()
    }
    compare("The loss and its gradients, torch", cases, rounds=5)


def outputs(steps: int) -> None:
    size = BATCH * steps * CLASSES * 4 / 2**20
    print(f"\nPeak over the size of the returned logits ({size:.0f} MiB), torch\n")
    print("| | No gradients | Through backward |\n|---|--:|--:|")
    for name, options in {
        "List and `stack`": {"method": "stack"},
        "`Decoder`": {"method": "lean"},
    }.items():
        peaks = (
            peak_mib(Case(f"{TORCH}:outputs", {**options, "steps": steps, "backward": backward}))
            for backward in (False, True)
        )
        print(f"| {name} |", *(f"{peak / size:.2f} |" for peak in peaks), flush=True)


def buffer(steps: int) -> None:
    lengths = [steps // 4, steps * 3 // 4, steps * 5 // 2]
    print("\nMilliseconds, for steps of 32 x 2000\n")
    print("| Steps |", *(f"{length} |" for length in lengths), "\n|---|--:|--:|--:|")

    def table(builder: str, rows: dict[str, dict[str, str]], rounds: int) -> None:
        cases = {
            f"{name} {length}": Case(builder, {**options, "steps": length})
            for length in lengths
            for name, options in rows.items()
        }
        seconds = step_seconds(cases, rounds=rounds, env=ON_TENSORFLOW)
        for name in rows:
            cells = (f"{seconds[f'{name} {length}'] * 1000:.0f} |" for length in lengths)
            print(f"| {name} |", *cells, flush=True)

    rows = {
        "torch backward: `stack`": {"method": "stack"},
        "torch backward: `StepBuffer`": {"method": "buffer"},
    }
    table(f"{TORCH}:buffer_backward", rows, 15)
    assigned = Case(f"{TORCH}:buffer_backward", {"method": "assign", "steps": lengths[0]})
    seconds = step_seconds({"": assigned}, rounds=1)[""]
    print(f"| torch backward: `out[:, t] = x` | {seconds * 1000:.0f} | | |")
    rows = {
        f"TensorFlow {engine}, both passes: `{method}`": {"method": method, "engine": engine}
        for engine in ("graph", "XLA")
        for method in ("TensorArray", "StepBuffer")
    }
    table(f"{KERAS}:buffer_pass", rows, 3)


def keras(steps: int) -> None:
    for engine in ("graph", "XLA"):
        options = {"xla": engine == "XLA", "steps": steps}
        cases = {
            "`tf.while_loop` and `TensorArray`": Case(
                f"{KERAS}:loss", {"method": "loop", **options}
            ),
            "`Decoder`, lean": Case(f"{KERAS}:loss", {"method": "lean", **options}),
        }
        title = f"The loss and its gradients, Keras on TensorFlow, {engine}"
        compare(title, cases, rounds=3, env=ON_TENSORFLOW)


def tracing(steps: int) -> None:
    os.environ.update(ON_TENSORFLOW)
    from benchmarks.decoder_keras import tracing_seconds

    tracing_seconds(4)  # imports, and AutoGraph's cache
    print("\nCPU seconds to trace the lean loss and its gradients\n")
    for length in (steps // 10, steps, steps * 10):
        print(f"{length} steps: {tracing_seconds(length):.2f}")


def main() -> None:
    parts = {part.__name__: part for part in (loss, outputs, buffer, keras, tracing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--steps", type=int, default=400)
    options = parser.parse_args()
    if options.steps < 10 or not set(options.parts) <= set(parts):
        parser.error(f"expected parts among {list(parts)}, and at least 10 steps")
    for name in options.parts or parts:
        parts[name](options.steps)


if __name__ == "__main__":
    main()
