"""The host's share of a DenseNet-121 step with kernels, measured without a GPU.

The tensors are tiny and lie on the CPU. Each kernel goes through Triton's own launcher into a
driver that does nothing. Every other op really runs, in plain and in converted code alike.
"""

import contextlib
import functools
import itertools
import tempfile
from pathlib import Path

import torch
import torchvision
import triton
from triton.backends.nvidia.driver import CudaDriver

import slimskip
from benchmarks import mock_driver
from benchmarks.harness import Case, Step, step_samples
from benchmarks.kernel_plans import DENSENET_121, running_on
from slimskip.backends.torch.dense.kernels import running
from slimskip.backends.torch.kernel_runner import TorchRunner

# DenseNet-121's layers at a quarter of their width, since the CPU does the arithmetic.
GROWTH = 8
_for_the_process = contextlib.ExitStack()


class MockRunner(TorchRunner):
    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self.card, driver = 0, CudaDriver()
        driver.get_current_device, driver.get_device_capability = lambda: 0, lambda _: (9, 0)
        triton.runtime.driver.set_active(driver)

    def stream(self):
        return contextlib.nullcontext(mock_driver.STREAM)


@functools.cache
def _use_the_mock() -> None:
    _for_the_process.enter_context(running_on(MockRunner()))


def _training(kind: str, channels_last: bool):
    torch.manual_seed(0)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model = torchvision.models.DenseNet(GROWTH, DENSENET_121[2], 2 * GROWTH, num_classes=10)
    model.to(memory_format=layout)
    if kind != "plain":
        _use_the_mock()
        model = slimskip.convert(model)
    weights = list(model.parameters())

    def train(batch: int = 2, height: int = 32, width: int = 32) -> None:
        for weight in weights:
            weight.grad = None
        model(torch.empty(batch, 3, height, width, memory_format=layout).zero_()).sum().backward()

    return train


def step(kind: str, channels_last: bool = False) -> Step:
    return _training(kind, channels_last)


def step_at_new_sizes(again: bool, forgetting: bool = False) -> Step:
    """Each call takes a size that no block has seen; one that is `again` follows at that size."""
    train = _training("lean", channels_last=True)
    torch.backends.mkldnn.enabled = False  # it would plan its convolutions for each size too
    sizes = itertools.product((2, 3, 4, 5), (32, 64), (32, 64))

    def run() -> None:
        if forgetting and not again:
            running.recordings_of.cache_clear()
        train(*((2, 32, 32) if forgetting else next(sizes)))

    return run


def seconds(cases: dict[str, Case], rounds: int) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        return step_samples(cases, rounds=rounds, env=mock_driver.build(Path(folder)))
