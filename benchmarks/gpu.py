"""Run every GPU test and benchmark within eight minutes, and write the results to a JSON file.

It needs torch, torchvision, Triton, pytest and hypothesis, and neither TensorFlow nor an install.
With JAX it also tests the XLA handler on the GPU; with Liger it adds Liger's loss as a peer.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import ROOT

SECONDS = 460
CASES = [sys.executable, "-m", "benchmarks.gpu_cases"]


class Job:
    """A command in a process group of its own, so that its workers end with it."""

    def __init__(self, command: list[str], environment: dict[str, str]) -> None:
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.started = time.monotonic()
        self.process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=environment,
            stdout=self.log,
            stderr=subprocess.STDOUT,
            process_group=0,
        )

    def stop(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def finish(self, seconds: float | None) -> dict:
        try:
            status = "failed" if self.process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            status = "ran out of time"
        finally:
            self.stop()
        with self.log:
            self.log.seek(0)
            lines = self.log.read().splitlines()
        return {
            "status": status,
            "seconds": round(time.monotonic() - self.started),
            "figures": [json.loads(line[7:]) for line in lines if line.startswith("figure ")],
            "output": [line for line in lines if not line.startswith("figure ")][-300:],
        }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=time.strftime("gpu-%Y%m%d-%H%M%S.json"))
    parser.add_argument(
        "--dry-run", action="store_true", help="rehearse on a CPU, tiny and interpreted"
    )
    arguments = parser.parse_args()
    dry_run, deadline = arguments.dry_run, time.monotonic() + SECONDS
    if arguments.output.exists():
        parser.error(f"the result file must be a new one. Received: {arguments.output}")
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    environment |= {"SLIMSKIP_KERNELS": "auto", "TRITON_INTERPRET": str(int(dry_run))}
    environment.pop("GPU_DRY_RUN", None)
    if dry_run:
        environment |= {"GPU_DRY_RUN": "1", "CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    machine = Job([*CASES, "machine"], environment).finish(120)
    if machine["status"] != "passed":
        print("\n".join(machine["output"][-3:]), file=sys.stderr)
        return 2

    tests = [sys.executable, "-m", "pytest", "tests/gpu", "-q", "--tb=short", "-rfEs"]
    if importlib.util.find_spec("xdist") and not dry_run:
        tests += ["-n", str(min(8, os.cpu_count() or 1))]  # most of their time is compiling
    info = [sys.executable, "-m", "slimskip", "info", "--framework", "torch"]
    results = {"dry_run": dry_run, "machine": machine["figures"][0], "jobs": {}}

    def record(name: str, job: Job, seconds: float) -> None:
        left = max(0.0, min(seconds, deadline - time.monotonic()))
        found = results["jobs"][name] = job.finish(None if dry_run else left)
        arguments.output.write_text(json.dumps(results, indent=1) + "\n")
        print(f"\n{name}: {found['status']} in {found['seconds']} s")
        shown = found["output"][-(1 if found["status"] == "passed" else 40) :]
        for line in [*(found["figures"] or shown), *(shown if found["status"] == "failed" else [])]:
            print(f"  {line}", flush=True)

    # Untimed work shares the machine: `torch.compile` fills its cache while the tests run.
    with contextlib.ExitStack() as stack:
        if not dry_run:
            stack.callback((warming := Job([*CASES, "compiled"], environment)).stop)
        stack.callback((describing := Job(info, environment)).stop)
        record("tests", Job(tests, environment), 190)
        record("info", describing, 10)
        if not dry_run:
            warming.finish(max(0.0, deadline - 230 - time.monotonic()))
    for name, seconds in (("dense", 110), ("loss", 30), ("gated_sum", 25), ("compiled", SECONDS)):
        record(name, Job([*CASES, name], environment), seconds)
    print(f"\nWrote {arguments.output}" + (" (a dry run: its figures mean nothing)" * dry_run))
    return int(any(job["status"] != "passed" for job in results["jobs"].values()))


if __name__ == "__main__":
    sys.exit(main())
