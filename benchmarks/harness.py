"""How every benchmark measures peak memory and time on a CPU (Linux only).

A case is a function that builds a model and returns its step, a callable without arguments. It is
named as "module:function", so that a fresh process can import it.

- Peak: the process's high-water mark during one step, less its resident size before. Each case
  gets its own process, in which the allocator hands every large block straight back.
- Time: rivals take turns in one process, whose allocator never hands memory back. Otherwise page
  faults would flatter the code that allocates least.
"""

import ctypes
import gc
import importlib
import json
import os
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
RETURN_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": "65536",
    # Either of TensorFlow's pools would serve the step from what the warm-up left in it.
    "TF_ONEDNN_USE_SYSTEM_ALLOCATOR": "true",
    "TF_CPU_ALLOCATOR_USE_BFC": "false",
}
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "2000000000", "MALLOC_TRIM_THRESHOLD_": "8000000000"}
MOST_PROCESSES = 2

Step = Callable[[], object]


@dataclass(frozen=True)
class Case:
    builder: str
    options: Mapping[str, Any] = field(default_factory=dict)

    def build(self) -> Step:
        module, function = self.builder.split(":")
        return getattr(importlib.import_module(module), function)(**self.options)


def peak_mib(case: Case, *, threads: int = 1, env: Mapping[str, str] | None = None) -> float:
    return _in_fresh_process("peak", [case], 1, threads, {**RETURN_MEMORY, **(env or {})})


def peaks_mib(
    cases: Mapping[str, Case], *, threads: int = 1, env: Mapping[str, str] | None = None
) -> dict[str, float]:
    """A peak needs no idle machine, so a few are measured at once."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_PROCESSES)) as pool:
        peaks = pool.map(lambda case: peak_mib(case, threads=threads, env=env), cases.values())
        return dict(zip(cases, peaks, strict=True))


def step_samples(
    cases: Mapping[str, Case],
    *,
    rounds: int = 7,
    threads: int = 1,
    env: Mapping[str, str] | None = None,
) -> dict[str, list[float]]:
    """Each case's seconds in each of `rounds` interleaved steps."""
    environment = {**KEEP_MEMORY, **(env or {})}
    samples = _in_fresh_process("time", list(cases.values()), rounds, threads, environment)
    return dict(zip(cases, samples, strict=True))


def first_seconds(case: Case, env: Mapping[str, str]) -> float:
    return _in_fresh_process("first", [case], 1, 1, {**KEEP_MEMORY, **env})


def profiled_and_process_mib(case: Case, env: Mapping[str, str]) -> list[float]:
    """One step's peak by `slimskip.profile`, and by the process's high-water mark."""
    return _in_fresh_process("profile", [case], 1, 1, {**RETURN_MEMORY, **env})


def _in_fresh_process(
    measure: str, cases: list[Case], rounds: int, threads: int, env: Mapping[str, str]
) -> Any:
    pools = ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"]
    pools += ["TF_NUM_INTEROP_THREADS", "NPROC"]  # NPROC sizes XLA's pool
    environment = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "2", **env}
    environment |= dict.fromkeys(pools, str(threads))
    request = json.dumps([measure, [asdict(case) for case in cases], rounds])
    command = [sys.executable, "-m", "benchmarks.harness", request]
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"Measuring {cases} failed:\n{done.stderr[-4000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def status_mib(key: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) / 1024


def _measure_peak(step: Step) -> float:
    step()
    step()
    gc.collect()
    # Free heap left by tracing and compiling would serve the step without raising the mark.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status_mib("VmRSS")
    step()
    return status_mib("VmHWM") - before


def _measure_time(steps: list[Step], rounds: int) -> list[list[float]]:
    warm_up = 1
    samples: list[list[float]] = [[] for _ in steps]
    for _ in range(warm_up + rounds):
        for step, taken in zip(steps, samples, strict=True):
            start = time.perf_counter()
            step()
            taken.append(time.perf_counter() - start)
    return [taken[warm_up:] for taken in samples]


def _measure_both_peaks(step: Step) -> list[float]:
    from slimskip import profile

    process = _measure_peak(step)
    return [profile(step).peak_bytes / 2**20, process]


if __name__ == "__main__":
    measure, described, rounds = json.loads(sys.argv[1])
    steps = [Case(**case).build() for case in described]
    measures = {
        "peak": lambda: _measure_peak(steps[0]),
        "profile": lambda: _measure_both_peaks(steps[0]),
        "first": lambda: timeit.timeit(steps[0], "gc.enable()", number=1, globals={"gc": gc}),
        "time": lambda: _measure_time(steps, rounds),
    }
    print("\n" + json.dumps(measures[measure]()))
