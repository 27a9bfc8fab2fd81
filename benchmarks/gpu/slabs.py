"""A 3-D U-Net in slabs: its peak against its budget, and its numbers against plain code's."""

import functools
import itertools

import torch
from torch import Tensor, nn

import slimskip
from benchmarks.gpu.budgets import convert_and_check
from benchmarks.gpu.figures import DRY_RUN, case, report
from benchmarks.gpu.measuring import DEVICE, Step, measure

# The budget is this share of the lean mode's peak, which recomputing alone cannot meet.
SHARE_OF_LEAN = 0.6


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        pairs = list(itertools.pairwise(widths))
        self.first = _level(1, widths[0])
        self.down = nn.ModuleList(_level(narrow, wide) for narrow, wide in pairs)
        self.enlarge = nn.ModuleList(
            nn.ConvTranspose3d(wide, narrow, 2, 2) for narrow, wide in reversed(pairs)
        )
        self.up = nn.ModuleList(_level(2 * narrow, narrow) for narrow, _ in reversed(pairs))
        self.head = nn.Conv3d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.first(x), []
        for level in self.down:
            skips.append(x)
            x = level(nn.functional.max_pool3d(x, 2))
        for enlarge, level in zip(self.enlarge, self.up, strict=True):
            x = level(torch.cat([skips.pop(), enlarge(x)], 1))
        return self.head(x)


def _level(channels: int, width: int) -> nn.Sequential:
    def unit(given: int) -> list[nn.Module]:
        convolution = nn.Conv3d(given, width, 3, padding=1, bias=False)
        return [convolution, nn.InstanceNorm3d(width, affine=True), nn.LeakyReLU()]

    return nn.Sequential(*unit(channels), *unit(width))


def u_net() -> None:
    widths, sizes = ((16, 16), (96, 32, 32)) if DRY_RUN else ((32, 64, 128), (192, 128, 128))
    torch.manual_seed(0)
    model = UNet(widths).to(DEVICE)
    volume = torch.randn(1, 1, *sizes, device=DEVICE)
    # A loss outside the model is not in the budget, so a squared loss's gradient is made here.
    gradient = model(volume).detach()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        precise = _results(model, volume, gradient)
    # A CPU without bfloat16 of its own would take many minutes over these convolutions.
    has_half = not DRY_RUN or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    for dtype in (torch.bfloat16, torch.float32) if has_half else (torch.float32,):
        with case(f"U-Net, {str(dtype).removeprefix('torch.')}") as label:
            _compare(label, model, volume, gradient.to(dtype), precise)


def _compare(
    name: str, model: nn.Module, volume: Tensor, gradient: Tensor, precise: dict[str, Tensor]
) -> None:
    step_of = functools.partial(_step, volume=volume, gradient=gradient)
    measure(f"{name}, plain", step_of(model))
    budget = int(SHARE_OF_LEAN * measure(f"{name}, lean", step_of(slimskip.convert(model))))
    name = f"{name}, slabs"
    in_slabs = convert_and_check(name, model, step_of, budget)
    if not slimskip.conversion.report(in_slabs).plan.slabs:
        report(case=name, failed="no stage ran in slabs")
    # Slabs round in another order, so they are held to plain code's own distance from float32.
    found, plain = (_results(each, volume, gradient) for each in (in_slabs, model))
    for what, wanted in precise.items():
        error, plain_error = (_relative_error(each[what], wanted) for each in (found, plain))
        report(case=f"{name}, {what}", error=error, plain_error=plain_error)
        if not error <= 2 * plain_error + 5e-3:
            report(case=f"{name}, {what}", failed="it differs from plain code's")
    measure(name, step_of(in_slabs))


def _forward(model: nn.Module, volume: Tensor, dtype: torch.dtype) -> Tensor:
    with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == torch.bfloat16):
        return model(volume)


def _step(model: nn.Module, volume: Tensor, gradient: Tensor) -> Step:
    def step() -> None:
        _forward(model, volume, gradient.dtype).backward(gradient)
        model.zero_grad()

    return step


def _results(model: nn.Module, volume: Tensor, gradient: Tensor) -> dict[str, Tensor]:
    output = _forward(model, volume, gradient.dtype)
    output.backward(gradient)
    gradients = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    model.zero_grad()
    return {"output": output.detach().float(), "gradients": gradients}


def _relative_error(found: Tensor, wanted: Tensor) -> float:
    return float(f"{(found - wanted).norm() / wanted.norm():.2e}")
