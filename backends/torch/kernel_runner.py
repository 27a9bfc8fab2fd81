"""Running the shared kernels on torch tensors, on torch's current stream."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from slimskip.backends.frameworks import dtype_name
from slimskip.backends.kernels.runtime import selection
from slimskip.backends.kernels.runtime.launch import (
    VECTOR_BYTES,
    InPlace,
    Launch,
    Launcher,
    New,
    Runner,
)
from slimskip.backends.kernels.runtime.selection import Obstacle, Results, Sample, Trial
from slimskip.backends.torch import internals
from slimskip.backends.torch.guards import is_ordinary


class TorchRunner:
    """Runs one launcher at a time. A dense pass has so many that it uses a recording instead."""

    def __init__(self, device: torch.device) -> None:
        from slimskip.backends.kernels.runtime import execution  # loads Triton

        self.device = device
        self.card: int | None = device.index if device.type == "cuda" else None  # None interprets
        self._execution = execution

    def run(self, launcher: Launcher, *operands: Any, **settings: Any) -> list[Tensor]:
        written, tensors = [], []
        for operand in operands:
            tensor = operand
            if type(operand) is New:
                dtype = getattr(torch, operand.dtype)
                written.append(
                    tensor := torch.empty(operand.shape, dtype=dtype, device=self.device)
                )
            elif type(operand) is InPlace:
                written.append(tensor := operand.tensor)
            tensors.append(tensor)
        described = tuple(None if each is None else describe(each, self.device) for each in tensors)
        addresses = [0 if each is None else each.data_ptr() for each in tensors]
        call = (launcher, described, tuple(settings.items()), addresses, self.card)
        with contextlib.nullcontext(0) if self.card is None else self.stream() as stream:
            self._execution.execute(*call, stream)
        return written

    def shape(self, tensor: Tensor) -> tuple[Any, ...]:
        return tensor.shape

    def dtype(self, tensor: Tensor) -> str:
        return dtype_name(tensor)

    @contextlib.contextmanager
    def stream(self) -> Iterator[int]:
        """Make the card current, and yield the handle of torch's stream on it."""
        with torch.cuda.device(self.card):
            yield internals.raw_stream(self.device.index)

    def interpret(self, launch: Launch, addresses: Sequence[int]) -> None:
        from slimskip.backends.kernels.runtime import interpreter

        interpreter.interpret(launch, addresses)


class Family(NamedTuple):
    """Kernels that are checked and used together."""

    trial: Trial

    def runner(self, tensor: Tensor, *options: Hashable) -> Runner | None:
        """A runner for `tensor`'s device, or None where the framework's ops are to be used.

        The first call for a device, a dtype and `options` runs the trial, which gets the options.
        """
        runner = runner_for(tensor)
        if runner and (obstacle := self._check(tensor.device, dtype_name(tensor), options)):
            selection.warn_once(obstacle)
            return None
        return runner

    def obstacle(self, device: torch.device, dtype: str) -> Obstacle | None:
        return find_obstacle(device, dtype) or self._check(device, dtype, ())

    def _check(
        self, device: torch.device, dtype: str, options: Sequence[Hashable]
    ) -> Obstacle | None:
        key = (self, device, dtype, options)
        if not selection.is_checked(key) and (obstacle := capturing(device)):
            return obstacle

        def trial(with_kernels: bool, sample: Sample) -> Sequence[Tensor]:
            return self.trial(_runner_on(device) if with_kernels else None, sample, *options)

        evaluate = functools.partial(run_trial, trial, device=device, dtype=dtype)
        return selection.check_once(key, dtype, evaluate)


def runner_for(tensor: Tensor) -> TorchRunner | None:
    """None where kernels are ruled out before any is tried."""
    # Fake, sharded and `torch.func` tensors have no address to give.
    if torch.compiler.is_compiling() or not is_ordinary(tensor) or internals.is_transformed(tensor):
        return None
    if obstacle := find_obstacle(tensor.device, dtype_name(tensor)):
        selection.warn_once(obstacle)
        return None
    return _runner_on(tensor.device)


def find_obstacle(device: torch.device, dtype: str) -> Obstacle | None:
    return selection.find_obstacle(device.type, dtype) or _unfit(device)


def capturing(device: torch.device) -> Obstacle | None:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return Obstacle("they cannot be checked while a CUDA graph is captured", True)
    return None


def run_trial(
    trial: Callable[[bool, Sample], Sequence[Tensor]],
    with_kernels: bool,
    device: torch.device,
    dtype: str,
) -> Results:
    seeds = itertools.count()

    def sample(shape: Sequence[int], dtype: str = dtype) -> Tensor:
        values = torch.from_numpy(selection.normal_values(next(seeds), shape))
        return values.to(device, getattr(torch, dtype))

    with torch.no_grad():
        return [each.detach().cpu().double().numpy() for each in trial(with_kernels, sample)]


def describe(tensor: Tensor, device: torch.device) -> tuple[str, Any, tuple[int, ...], int]:
    """An `execution.Description`."""
    if tensor.device != device:  # a kernel would read another device's address as its own
        raise ValueError(
            f"Expected every tensor on {device}. Move the layer and its inputs to one device. "
            f"Received: a tensor on {tensor.device}"
        )
    alignment = math.gcd(tensor.data_ptr(), VECTOR_BYTES)
    return dtype_name(tensor), tensor.shape, tensor.stride(), alignment


def devices() -> list[torch.device]:
    cards = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [torch.device("cpu"), *cards]


@functools.cache
def _runner_on(device: torch.device) -> TorchRunner:
    return TorchRunner(device)


@functools.cache
def _unfit(device: torch.device) -> Obstacle | None:
    if device.type == "cuda" and (
        torch.version.hip or torch.cuda.get_device_capability(device)[0] < 8
    ):
        return Obstacle(selection.UNFIT_CARD)
    return None
