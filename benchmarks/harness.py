"""How every benchmark measures peak memory and time on a CPU (Linux only).

A case is a function that builds a model and returns its step, a callable without arguments. It is
named as "module:function", so that a fresh process can import it. All figures of a row come from
one process, whose allocator has one of three set-ups:

- `CACHING` never hands memory back, like a GPU's. Rivals take turns in one process. The peak is
  that of the tensors, as the framework's allocator reports it.
- `AS_SHIPPED` is what users have. Each rival has a process, and the processes take turns. The peak
  is how far all steps together, the first too, raise the process's high-water mark.
- `RETURNING` hands every large block straight back, so the high-water mark of a warm step is that
  of all that it allocates. Page faults make it slow, so it is never timed.
"""

import contextlib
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
RETURNING = {
    "MALLOC_MMAP_THRESHOLD_": "65536",
    # Either of TensorFlow's pools would serve the step from what the warm-up left in it.
    "TF_ONEDNN_USE_SYSTEM_ALLOCATOR": "true",
    "TF_CPU_ALLOCATOR_USE_BFC": "false",
}
CACHING = {"MALLOC_MMAP_THRESHOLD_": "2000000000", "MALLOC_TRIM_THRESHOLD_": "8000000000"}
AS_SHIPPED: dict[str, str] = {}
MOST_PROCESSES = 2
_TUNING = ("MALLOC_", "GLIBC_TUNABLES", "LD_PRELOAD", "THP_MEM_ALLOC_ENABLE")

Step = Callable[[], object]
# Each rival's peak in MiB, and its seconds in each round.
Figures = tuple[dict[str, float], dict[str, list[float]]]


@dataclass(frozen=True)
class Case:
    builder: str
    options: Mapping[str, Any] = field(default_factory=dict)

    def build(self) -> Step:
        module, function = self.builder.split(":")
        return getattr(importlib.import_module(module), function)(**self.options)


def peak_mib(case: Case, *, threads: int = 1, env: Mapping[str, str] | None = None) -> float:
    return _in_fresh_process("peak", [case], 1, threads, {**RETURNING, **(env or {})})


def peaks_mib(cases: Mapping[str, Case]) -> dict[str, float]:
    return few_at_once(peak_mib, cases)


def tensor_peaks(cases: Mapping[str, Case]) -> dict[str, float]:
    """The peaks that `tensor_figures` would give."""
    return few_at_once(lambda case: tensor_figures({"": case}, rounds=0)[0][""], cases)


def few_at_once(measure: Callable[[Any], Any], jobs: Mapping[str, Any]) -> dict[str, Any]:
    """For measures that start a process and need no idle machine, as peaks do not."""
    with ThreadPoolExecutor(MOST_PROCESSES) as pool:
        return dict(zip(jobs, pool.map(measure, jobs.values()), strict=True))


def step_samples(
    cases: Mapping[str, Case],
    *,
    rounds: int = 7,
    threads: int = 1,
    env: Mapping[str, str] | None = None,
) -> dict[str, list[float]]:
    """Each case's seconds in each of `rounds` interleaved steps."""
    environment = {**CACHING, **(env or {})}
    samples = _in_fresh_process("time", list(cases.values()), rounds, threads, environment)
    return dict(zip(cases, samples, strict=True))


def tensor_figures(
    cases: Mapping[str, Case],
    *,
    rounds: int,
    threads: int = 1,
    env: Mapping[str, str] | None = None,
) -> Figures:
    environment = {**CACHING, **(env or {})}
    peaks, samples = _in_fresh_process("race", list(cases.values()), rounds, threads, environment)
    return dict(zip(cases, peaks, strict=True)), dict(zip(cases, samples, strict=True))


def process_figures(
    cases: Mapping[str, Case],
    *,
    rounds: int,
    threads: int = 1,
    env: Mapping[str, str] | None = None,
) -> Figures:
    """The first step counts towards the peak, and is not timed."""
    environment = _environment(threads, {**AS_SHIPPED, **(env or {})})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    peaks, samples = {}, {name: [] for name in cases}
    with contextlib.ExitStack() as stack:
        processes = {
            name: stack.enter_context(
                subprocess.Popen(_command("steps", [case], 0), env=environment, cwd=ROOT, **pipes)
            )
            for name, case in cases.items()
        }
        for _ in range(1 + rounds):
            for name, process in processes.items():
                print("step", file=process.stdin, flush=True)
                if not (answer := process.stdout.readline()):
                    raise RuntimeError(f"Measuring {cases[name]} failed")
                peaks[name], seconds = json.loads(answer)
                samples[name].append(seconds)
    return peaks, {name: seconds[1:] for name, seconds in samples.items()}


def first_seconds(case: Case, env: Mapping[str, str]) -> float:
    return _in_fresh_process("first", [case], 1, 1, {**CACHING, **env})


def profiled_and_process_mib(case: Case, env: Mapping[str, str]) -> list[float]:
    """One step's peak by `slimskip.profile`, and by the process's high-water mark."""
    return _in_fresh_process("profile", [case], 1, 1, {**RETURNING, **env})


def _environment(threads: int, env: Mapping[str, str]) -> dict[str, str]:
    pools = ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"]
    pools += ["TF_NUM_INTEROP_THREADS", "NPROC"]  # NPROC sizes XLA's pool
    untuned = {name: value for name, value in os.environ.items() if not name.startswith(_TUNING)}
    return {**untuned, "TF_CPP_MIN_LOG_LEVEL": "2", **env, **dict.fromkeys(pools, str(threads))}


def _command(measure: str, cases: list[Case], rounds: int) -> list[str]:
    request = json.dumps([measure, [asdict(case) for case in cases], rounds])
    return [sys.executable, "-m", "benchmarks.harness", request]


def _in_fresh_process(
    measure: str, cases: list[Case], rounds: int, threads: int, env: Mapping[str, str]
) -> Any:
    command, environment = _command(measure, cases, rounds), _environment(threads, env)
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"Measuring {cases} failed:\n{done.stderr[-4000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def status_mib(key: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) / 1024


def _reset_high_water_mark() -> float:
    gc.collect()
    # Free heap left by building, tracing and compiling would serve a step without raising the mark.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return status_mib("VmRSS")


def _measure_peak(step: Step) -> float:
    step()
    step()
    before = _reset_high_water_mark()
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


def _tensor_peak(step: Step) -> float:
    from slimskip import profile

    return profile(step).peak_bytes / 2**20


def _measure_race(steps: list[Step], rounds: int) -> list[Any]:
    samples = _measure_time(steps, rounds)
    return [list(map(_tensor_peak, steps)), samples]


def _measure_both_peaks(step: Step) -> list[float]:
    process = _measure_peak(step)
    return [_tensor_peak(step), process]


def _serve_steps(step: Step) -> None:
    """Run a step for each line of the input, and answer with the growth so far and its seconds."""
    before = _reset_high_water_mark()
    for _ in sys.stdin:
        start = time.perf_counter()
        step()
        seconds = time.perf_counter() - start
        print(json.dumps([status_mib("VmHWM") - before, seconds]), flush=True)


if __name__ == "__main__":
    measure, described, rounds = json.loads(sys.argv[1])
    steps = [Case(**case).build() for case in described]
    measures = {
        "peak": lambda: _measure_peak(steps[0]),
        "profile": lambda: _measure_both_peaks(steps[0]),
        "first": lambda: timeit.timeit(steps[0], "gc.enable()", number=1, globals={"gc": gc}),
        "time": lambda: _measure_time(steps, rounds),
        "race": lambda: _measure_race(steps, rounds),
    }
    if measure == "steps":
        _serve_steps(steps[0])
    else:
        print("\n" + json.dumps(measures[measure]()))
