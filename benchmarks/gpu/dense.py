"""DenseNet-121 at batch 64 on the dense kernels, beside its peers."""

import torch
from torch import nn
from torchvision.models import DenseNet

from benchmarks.gpu.compiled import compile_model
from benchmarks.gpu.figures import DRY_RUN, case, report
from benchmarks.gpu.measuring import DEVICE, Step, measure, seconds_of, training, use_kernels
from benchmarks.kernel_plans import DENSENET_121, trunk

LISTED_KERNELS = 16


def beside_peers() -> None:
    use_kernels(True)
    for kind in ("plain", "lean", "fast", "memory_efficient"):
        with case(f"DenseNet-121, {kind}") as label:
            measure(label, _step(kind))
    with case("DenseNet-121, lean, time by kernel"):
        _report_slowest_kernels(_step("lean"))
    use_kernels(False)
    measure("DenseNet-121, lean, kernels off", _step("lean"))


def channels_first() -> None:
    use_kernels(True)
    for kind in ("plain", "lean"):
        measure(f"DenseNet-121, {kind}, channels first", _step(kind, torch.contiguous_format))


def compiled() -> None:
    measure("DenseNet-121, plain, compiled", _step("plain", is_compiled=True))


def _step(
    kind: str, layout: torch.memory_format = torch.channels_last, *, is_compiled: bool = False
) -> Step:
    torch.backends.cudnn.benchmark = True
    channels, growth, depths = (8, 4, (1, 1)) if DRY_RUN else DENSENET_121
    model = DenseNet(growth, depths, channels)
    model.features = nn.Sequential(
        *model.features[:4], *trunk(kind, channels, growth, depths), model.features[-1]
    )
    model.to(DEVICE, memory_format=layout)
    shape = (2, 3, 16, 16) if DRY_RUN else (64, 3, 224, 224)
    images = torch.randn(shape, device=DEVICE).contiguous(memory_format=layout)
    labels = torch.randint(1000, shape[:1], device=DEVICE)
    call = compile_model(model) if is_compiled else model
    return training(lambda: nn.functional.cross_entropy(call(images), labels), model.parameters())


def _report_slowest_kernels(step: Step) -> None:
    with torch.profiler.profile() as profile:
        seconds_of(step)
    kernels = [each for each in profile.key_averages() if each.device_type.name == DEVICE.upper()]
    for each in sorted(kernels, key=lambda each: -each.self_device_time_total)[:LISTED_KERNELS]:
        report(kernel=each.key[:70], launches=each.count, ms=round(each.device_time_total / 1e3, 2))
