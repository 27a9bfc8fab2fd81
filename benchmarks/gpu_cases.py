"""The benchmarks of `benchmarks.gpu`. Each prints its figures as it finds them."""

import gc
import importlib.metadata
import importlib.util
import json
import os
import platform
import statistics
import sys
import time

import torch
from torch import nn

DRY_RUN = bool(os.environ.get("GPU_DRY_RUN"))
DEVICE = "cpu" if DRY_RUN else "cuda"


def report(**figures) -> None:
    print("figure", json.dumps(figures), flush=True)


def measure(name: str, step, *, kernels: bool = True) -> None:
    """A step's median time, the part that the host takes, and the peak above resting memory."""
    os.environ["SLIMSKIP_KERNELS"] = "on" if kernels else "off"
    times, host_times, peak = [], [], None
    for _ in range(1 if DRY_RUN else 20):
        synchronise()
        start = time.perf_counter()
        step()
        host_times.append(time.perf_counter() - start)
        synchronise()
        times.append(time.perf_counter() - start)
    if not DRY_RUN:
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        peak = round((torch.cuda.max_memory_allocated() - before) / 2**20)
    step_ms, host_ms = (
        round(1e3 * statistics.median(each[-15:]), 2) for each in (times, host_times)
    )
    report(case=name, peak_mib=peak, step_ms=step_ms, host_ms=host_ms)


def synchronise() -> None:
    if not DRY_RUN:
        torch.cuda.synchronize()


def training(loss, tensors):
    """Gradients are dropped at the end of a step, so that they count towards its peak."""

    def step() -> None:
        with torch.autocast(DEVICE, torch.bfloat16):
            value = loss()
        value.backward()
        for tensor in tensors:
            tensor.grad = None

    return step


def machine() -> None:
    if not (DRY_RUN or torch.cuda.is_available()):
        sys.exit("There is no CUDA GPU here, so nothing was run. --dry-run rehearses on a CPU.")
    versions = {name: importlib.metadata.version(name) for name in ("torch", "triton")}
    device = "none" if DRY_RUN else torch.cuda.get_device_name()
    report(gpu=device, python=platform.python_version(), cuda=torch.version.cuda, **versions)


def densenet_step(kind: str, *, channels_last: bool = True, compiled: bool = False):
    """DenseNet-121 at batch 64, in bfloat16 autocast."""
    from torchvision.models import DenseNet

    from benchmarks.kernel_plans import DENSENET_121, trunk

    torch.backends.cudnn.benchmark = True
    channels, growth, depths = (8, 4, (1, 1)) if DRY_RUN else DENSENET_121
    model = DenseNet(growth, depths, channels)
    model.features = nn.Sequential(
        *model.features[:4], *trunk(kind, channels, growth, depths), model.features[-1]
    )
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model.to(DEVICE, memory_format=layout)
    shape = (2, 3, 16, 16) if DRY_RUN else (64, 3, 224, 224)
    images = torch.randn(shape, device=DEVICE).contiguous(memory_format=layout)
    labels = torch.randint(1000, shape[:1], device=DEVICE)
    call = torch.compile(model, backend="eager" if DRY_RUN else "inductor") if compiled else model
    return training(
        lambda: nn.functional.cross_entropy(call(images), labels), [*model.parameters()]
    )


def dense() -> None:
    for kind in ("plain", "lean", "fast", "memory_efficient"):
        measure(f"DenseNet-121, {kind}", densenet_step(kind))
    measure("DenseNet-121, lean, kernels off", densenet_step("lean"), kernels=False)
    step = densenet_step("lean")
    os.environ["SLIMSKIP_KERNELS"] = "on"
    with torch.profiler.profile() as profile:
        step()
        synchronise()
    kernels = [each for each in profile.key_averages() if each.device_type.name == DEVICE.upper()]
    for each in sorted(kernels, key=lambda each: -each.self_device_time_total)[:16]:
        report(kernel=each.key[:70], launches=each.count, ms=round(each.device_time_total / 1e3, 2))
    for kind in () if DRY_RUN else ("plain", "lean"):
        measure(f"DenseNet-121, {kind}, channels first", densenet_step(kind, channels_last=False))


def compiled() -> None:
    measure("DenseNet-121, plain, torch.compile", densenet_step("plain", compiled=True))


def loss() -> None:
    from slimskip.backends.algorithms.loss.cross_entropy import Head
    from slimskip.backends.torch.loss.head_ops import head_losses

    rows, width, classes = (4, 8, 50) if DRY_RUN else (16384, 1024, 32000)
    features = torch.randn(rows, width, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    weight = (torch.randn(classes, width, device=DEVICE) / 32).bfloat16().requires_grad_()
    targets = torch.randint(classes, (rows,), device=DEVICE)
    scales = torch.full((rows,), 1 / rows, device=DEVICE)
    tensors = [features, weight]
    lean = training(
        lambda: head_losses(features, Head(weight, None), targets, scales, 0.0), tensors
    )
    plain = training(lambda: nn.functional.cross_entropy(features @ weight.T, targets), tensors)
    measure("loss, plain", plain)
    measure("loss, lean", lean)
    measure("loss, lean, kernels off", lean, kernels=False)
    if importlib.util.find_spec("liger_kernel") is None:
        return report(case="loss, Liger", skipped="liger-kernel is not installed")
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    fused = LigerFusedLinearCrossEntropyLoss()
    measure("loss, Liger", training(lambda: fused(weight, features, targets), tensors))


def gated_sum() -> None:
    from slimskip.layers.torch import SkipSum

    shape = (2, 4, 4, 4) if DRY_RUN else (64, 256, 56, 56)
    terms = [torch.randn(shape, device=DEVICE).bfloat16().requires_grad_() for _ in range(4)]
    for mode, kernels in (("plain", False), ("lean", True), ("lean", False)):
        layer = SkipSum([None] * len(terms), mode=mode).to(DEVICE)
        step = training(
            lambda layer=layer: layer(terms).square().mean(), [*terms, *layer.parameters()]
        )
        measure(f"gated sum, {mode}, kernels {'on' if kernels else 'off'}", step, kernels=kernels)


if __name__ == "__main__":
    import warnings

    from slimskip import SlimskipWarning

    warnings.simplefilter("error", SlimskipWarning)  # a fallback must not pass for a kernel's time
    {each.__name__: each for each in (machine, dense, compiled, loss, gated_sum)}[sys.argv[1]]()
