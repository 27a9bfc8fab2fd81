"""Running the shared kernels on torch tensors, on torch's current stream."""

import concurrent.futures
import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from slimskip.backends.kernels import selection
from slimskip.backends.kernels.launch import DTYPES, VECTOR_BYTES, InPlace, Launcher, New, Runner
from slimskip.backends.kernels.selection import Obstacle, Results, Trial

_NAMES: dict[torch.dtype, str] = {getattr(torch, name): name for name in (*DTYPES, "float64")}


class TorchRunner:
    def __init__(self, device: torch.device) -> None:
        from slimskip.backends.kernels import execution  # loads Triton

        self.device = device
        self._execution = execution

    def run(self, launcher: Launcher, *operands: Any, **settings: Any) -> list[Tensor]:
        written, addresses = [], []
        described: list[Any] = []
        for operand in operands:
            tensor = operand
            if type(operand) is New:
                written.append(tensor := self._allocate(operand))
            elif type(operand) is InPlace:
                written.append(tensor := operand.tensor)
            if tensor is None:
                described.append(None)
                addresses.append(0)
                continue
            # A kernel would read another device's address as its own.
            if tensor.device != self.device:
                raise ValueError(
                    f"Expected every tensor on {self.device}. Move the layer and its inputs to one "
                    f"device. Received: a tensor on {tensor.device}"
                )
            address = tensor.data_ptr()
            alignment = math.gcd(address, VECTOR_BYTES)
            described.append((_NAMES[tensor.dtype], tensor.shape, tensor.stride(), alignment))
            addresses.append(address)
        self._execute(launcher, tuple(described), tuple(settings.items()), addresses)
        return written

    def shape(self, tensor: Tensor) -> tuple[Any, ...]:
        return tensor.shape

    def dtype(self, tensor: Tensor) -> str:
        return _NAMES[tensor.dtype]

    def _execute(self, launcher: Launcher, operands: Any, settings: Any, addresses: Any) -> None:
        call = (launcher, operands, settings, addresses)
        if self.device.type == "cpu":
            return self._execution.execute(*call, None)
        index = self.device.index
        stream = torch._C._cuda_getCurrentRawStream(index)
        if torch.cuda.current_device() == index:
            return self._execution.execute(*call, index, stream)
        with torch.cuda.device(index):
            return self._execution.execute(*call, index, stream)

    def _allocate(self, new: New) -> Tensor:
        dtype = getattr(torch, new.dtype)
        if new.like is not None and new.like.shape == new.shape:
            return torch.empty_like(new.like, dtype=dtype)
        if new.like is None or new.like.is_contiguous():
            return torch.empty(new.shape, dtype=dtype, device=self.device)
        order = new.like.dim_order()
        return torch.empty_permuted(new.shape, order, dtype=dtype, device=self.device)


class Family(NamedTuple):
    """Kernels that are checked and used together. `info` finds each `*_kernels.FAMILY`."""

    name: str
    trial: Trial

    def runner(self, tensor: Tensor, *options: Hashable) -> Runner | None:
        """A runner for `tensor`'s device, or None where the framework's ops are to be used.

        The first call for a device, a dtype and `options` runs the trial, which gets the options.
        """
        if torch.compiler.is_compiling() or not _has_memory(tensor):
            return None
        obstacle = self.obstacle(tensor.device, _NAMES.get(tensor.dtype, "other"), *options)
        if obstacle is None:
            return _runner_for(tensor.device)
        selection.warn_once(obstacle)
        return None

    def obstacle(self, device: torch.device, dtype: str, *options: Hashable) -> Obstacle | None:
        obstacle = selection.find_obstacle(device.type, dtype)
        if obstacle or (obstacle := _unfit(device)):
            return obstacle
        key = (self, device, dtype, options)
        if not selection.is_checked(key) and _capturing(device):
            return Obstacle("they cannot be checked while a CUDA graph is captured", True)
        evaluate = functools.partial(self._evaluate, device, dtype, options)
        return selection.check_once(key, dtype, evaluate, _runner_for(device))

    def _evaluate(
        self, device: torch.device, dtype: str, options: Sequence[Hashable], runner: Runner | None
    ) -> Results:
        seeds = itertools.count()

        def sample(shape: Sequence[int], dtype: str = dtype) -> Tensor:
            values = torch.from_numpy(selection.normal_values(next(seeds), shape))
            return values.to(device, getattr(torch, dtype))

        @torch.no_grad()
        def results() -> Results:
            found = self.trial(runner, sample, *options)
            return [each.detach().cpu().double().numpy() for each in found]

        # A new thread is free of the caller's autocast, dispatch modes and saved-tensor hooks.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(results).result()


def devices() -> list[torch.device]:
    cards = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [torch.device("cpu"), *cards]


@functools.cache
def _runner_for(device: torch.device) -> Runner:
    return TorchRunner(device)


@functools.cache
def _unfit(device: torch.device) -> Obstacle | None:
    if device.type == "cuda" and (
        torch.version.hip or torch.cuda.get_device_capability(device)[0] < 8
    ):
        return Obstacle(selection.UNFIT_CARD)
    return None


def _capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _has_memory(tensor: Tensor) -> bool:
    """Fake, sharded and `torch.func` tensors have no address to give."""
    ordinary = type(tensor) in (Tensor, torch.nn.Parameter)
    return ordinary and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
