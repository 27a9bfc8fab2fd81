"""Runs tiles through a torch model, or a Keras model on torch."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from slimskip.tiling.layers_seen import any_input_size
from slimskip.tiling.plan import Index
from slimskip.tiling.torch_tracer import trace_torch
from slimskip.tiling.trace import Trace


class TorchRunner:
    def __init__(self, model: Callable[[Any], Any], x: Any, device: Any) -> None:
        self._model = model
        self._x = x
        self._home = x.device if isinstance(x, torch.Tensor) else torch.device("cpu")
        if device is None and isinstance(model, torch.nn.Module):
            weights = itertools.chain(model.parameters(), model.buffers())
            device = next((weight.device for weight in weights), None)
        self._device = self._home if device is None else torch.device(device)
        self._dtype = self._read((slice(0, 1),) * len(x.shape)).dtype
        self._output_dtypes: list[Any] = []

    @property
    def result_shares_device(self) -> bool:
        return self._home.type == self._device.type

    def trace(self, shape: Sequence[int], axes: Collection[int]) -> Trace:
        trace = trace_torch(self._model, shape, self._dtype, self._device, axes)
        self._output_dtypes = trace.output_dtypes
        return trace

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with torch.no_grad(), any_input_size():
            yield

    def _read(self, source: Index) -> torch.Tensor:
        """Always a copy: a model may write into its input, and the next tile overlaps this one."""
        part = self._x[source]
        if isinstance(part, torch.Tensor):
            return part.to(self._device, copy=True)
        native = np.array(part, dtype=np.dtype(part.dtype).newbyteorder("="))
        return torch.from_numpy(native).to(self._device)

    def call(self, source: Index) -> Any:
        return self._model(self._read(source))

    def blank_output(self, number: int, shape: Sequence[int]) -> Any:
        return torch.zeros(tuple(shape), dtype=self._output_dtypes[number], device=self._device)

    def allocate(self, shape: Sequence[int], like: Any) -> Any:
        if isinstance(self._x, torch.Tensor):
            dtype = torch.as_tensor(like).dtype
            return torch.empty(tuple(shape), dtype=dtype, device=self._home)
        return np.empty(shape, self.to_numpy(like).dtype)

    def to_numpy(self, tensor: Any) -> Any:
        if not isinstance(tensor, torch.Tensor):
            return np.asarray(tensor)
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)

    def store(self, array: Any, target: Index, tensor: Any) -> None:
        is_tensor = isinstance(array, torch.Tensor)
        array[target] = torch.as_tensor(tensor) if is_tensor else self.to_numpy(tensor)

    def finish(self, array: Any) -> Any:
        return array
