"""The profiler's peak beside the process's own high-water mark, on the dense benchmark's cases.

python -m benchmarks.profiler [torch] [keras]
"""

import argparse
import json
import os
import subprocess
import sys

from benchmarks.harness import RETURN_MEMORY, ROOT, Case, _measure_peak
from slimskip.profiling import profile

TORCH, KERAS = "benchmarks.dense_torch:training_step", "benchmarks.dense_keras:block_step"
ENGINES = [("tensorflow", engine) for engine in ("graph", "eager", "xla")] + [("torch", "eager")]


def both_peaks(case: Case, env: dict[str, str]) -> list[float]:
    """The profiler's MiB and the process's, in a fresh process like the harness's."""
    pools = ["OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "NPROC"]
    request = json.dumps([case.builder, case.options])
    command = [sys.executable, "-m", "benchmarks.profiler", "--case", request]
    environment = {**os.environ, **RETURN_MEMORY, **env, **dict.fromkeys(pools, "1")}
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"Profiling {case} failed:\n{done.stderr[-4000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["torch", "keras"], help="torch, keras or both")
    parser.add_argument("--case", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.case:
        step = Case(*json.loads(arguments.case)).build()
        process = _measure_peak(step)
        print(json.dumps([profile(step).peak_bytes / 2**20, process]))
        return
    if not set(arguments.parts) <= {"torch", "keras"}:
        parser.error("the parts are torch and keras")

    rows = []
    for kind in ("plain", "lean"):
        if "torch" in arguments.parts:
            rows.append((f"torch, {kind}", Case(TORCH, {"kind": kind}), {}))
        for backend, engine in ENGINES if "keras" in arguments.parts else []:
            case = Case(KERAS, {"kind": kind, "engine": engine})
            rows.append((f"Keras on {backend}, {engine}, {kind}", case, {"KERAS_BACKEND": backend}))
    print("| | Profiler MiB | Process MiB | Difference |\n|---|--:|--:|--:|")
    for name, case, env in rows:
        ours, process = both_peaks(case, env)
        print(f"| {name} | {ours:.0f} | {process:.0f} | {ours / process - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
