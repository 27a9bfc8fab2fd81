"""The launches of a training step, found on the meta device: nothing runs and no GPU is needed."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch
from torch import nn

from benchmarks.dense_torch import OURS, dense_block
from slimskip.backends.kernels.runtime import selection
from slimskip.backends.kernels.runtime.launch import Launch
from slimskip.backends.torch.dense import choice
from slimskip.backends.torch.dense.kernels import trial as dense_kernel_trial
from slimskip.backends.torch.kernel_runner import TorchRunner
from slimskip.layers.torch import Transition

# The first block's channels, the growth rate, and each block's layers.
DENSENET_121 = (64, 32, (6, 12, 24, 16))
DENSENET_BC_100 = (24, 12, (16, 16, 16))


class Planner(TorchRunner):
    def __init__(self, launches: list[Launch]) -> None:
        super().__init__(torch.device("meta"))
        self.launches = launches

    def interpret(self, launch, addresses) -> None:
        self.launches.append(launch)


@contextlib.contextmanager
def running_on(runner: TorchRunner) -> Iterator[None]:
    """Dense layers take `runner` for a card with TF32, and trust its kernels unchecked."""
    with (
        mock.patch.multiple(
            choice,
            runner_for=lambda _: None if selection.setting() == "off" else runner,
            uses_tf32=lambda _: True,
        ),
        mock.patch.object(dense_kernel_trial, "check", return_value=None),
    ):
        yield


@contextlib.contextmanager
def planning() -> Iterator[list[Launch]]:
    """Dense layers on the meta device add their launches to the list."""
    planner = Planner([])
    with (
        running_on(planner),
        mock.patch("slimskip.layers.torch.dense._runs_plain", return_value=False),
    ):
        yield planner.launches


def trunk(kind: str, channels: int, growth: int, depths: tuple[int, ...]) -> nn.Sequential:
    """A DenseNet's blocks and transitions, without stem and head."""
    from torchvision.models.densenet import _Transition

    modules = []
    for layers in depths:
        if modules:
            modules.append((Transition if kind in OURS else _Transition)(channels, channels // 2))
            channels //= 2
        modules.append(dense_block(kind, channels, layers, growth))
        channels += layers * growth
    return nn.Sequential(*modules)


def meta_step(model: nn.Module, shape: tuple[int, ...], dtype: torch.dtype, adjacent: bool = True):
    """Forward and backward, with convolutions in `dtype` and norms in float32, as in autocast."""
    model.to("meta")
    for module in model.modules():
        if isinstance(module, nn.modules.conv._ConvNd):
            module.to(dtype)
    x = torch.empty(shape, dtype=dtype, device="meta")
    if adjacent:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        if x.ndim == 4:
            model.to(memory_format=torch.channels_last)
    x.requires_grad_()

    def step() -> None:
        output = model(x)
        output.backward(torch.empty_like(output))

    return step
