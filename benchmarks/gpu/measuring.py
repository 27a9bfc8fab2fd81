"""A step's peak and its time, on the card or in a dry run."""

import gc
import os
import statistics
import time
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

import slimskip
from benchmarks.gpu.figures import DRY_RUN, mebibytes, report

DEVICE = "cpu" if DRY_RUN else "cuda"
WARM_UP_STEPS, TIMED_STEPS = (0, 1) if DRY_RUN else (3, 15)

Step = Callable[[], object]


def training(loss: Callable[[], Tensor], tensors: Iterable[Tensor]) -> Step:
    """A step in bfloat16 autocast. It drops its gradients, so that they count towards each peak."""
    tensors = list(tensors)

    def step() -> None:
        with torch.autocast(DEVICE, torch.bfloat16):
            value = loss()
        value.backward()
        for tensor in tensors:
            tensor.grad = None

    return step


def peak_bytes(step: Step) -> int:
    """The most that one step allocates, over what was alive before it."""
    gc.collect()
    if DRY_RUN:
        return slimskip.profile(step).peak_bytes
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def seconds_of(step: Step) -> tuple[float, float]:
    """The time until the card has finished a step, and until the host has launched all of it."""
    device = torch.get_device_module(DEVICE)
    device.synchronize()
    start = time.perf_counter()
    step()
    launched = time.perf_counter()
    device.synchronize()
    return time.perf_counter() - start, launched - start


def measure(name: str, step: Step) -> int:
    """Report a step's peak and its median times, and return the peak."""
    first_seconds, _ = seconds_of(step)
    for _ in range(WARM_UP_STEPS):
        step()
    peak = peak_bytes(step)
    samples = zip(*(seconds_of(step) for _ in range(TIMED_STEPS)), strict=True)
    step_ms, host_ms = (round(1e3 * statistics.median(each), 2) for each in samples)
    times = {"step_ms": step_ms, "host_ms": host_ms, "first_s": round(first_seconds, 1)}
    report(case=name, peak_mib=mebibytes(peak), **times)
    return peak


def use_kernels(wanted: bool) -> None:
    os.environ["SLIMSKIP_KERNELS"] = "on" if wanted else "off"
