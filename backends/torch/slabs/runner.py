"""Runs tiles through a torch model, or a Keras model on torch."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from slimskip.backends.algorithms.slabs.executor import Index, SlabOps
from slimskip.backends.algorithms.slabs.padding import Padding
from slimskip.backends.algorithms.slabs.spilling import Spill
from slimskip.backends.algorithms.tracing.building import Recorded, Unstageable
from slimskip.backends.algorithms.tracing.trace import ImageTrace, find_difference
from slimskip.backends.interrupts import InterruptDeferred
from slimskip.backends.layers_seen import (
    FailureAfterRefusal,
    LayersSeen,
    NotBuilt,
    TraceFailure,
    any_input_size,
)
from slimskip.backends.libraries import is_keras_layer
from slimskip.backends.structures import flatten, rebuild
from slimskip.backends.torch import internals
from slimskip.backends.torch.layouts import dense_in, order_in
from slimskip.backends.torch.slabs.ops import TorchSlabOps
from slimskip.backends.torch.slabs.translation import Translation
from slimskip.backends.torch.tracing.proof import trace_of
from slimskip.backends.torch.tracing.recorder import OpRecorder, TracedRun, without_data

_CHANNELS_LAST = [0, 2, 3, 1]


class TorchTileRunner:
    channels_last = False

    def __init__(self, model: Callable[[Any], Any], x: Any, device: Any) -> None:
        self._model = model
        self._x, self.padding = x, Padding(x.shape, {})
        self._home = x.device if isinstance(x, torch.Tensor) else torch.device("cpu")
        if device is None and isinstance(model, torch.nn.Module):
            weights = itertools.chain(model.parameters(), model.buffers())
            device = next((weight.device for weight in weights), None)
        self._device = self._home if device is None else torch.device(device)
        self._order = self._own_order = order_in(x)  # of a tile's dimensions in memory, and of x's
        self._has_compared_orders = False
        self.dtype = self.read((slice(0, 1),) * len(x.shape)).dtype
        self._output_dtypes: list[Any] = []
        # The CPU's convolutions copy any other layout there and back, which would cost what a halo
        # does. A model that cannot take this one, because it calls `view`, gets the input's.
        on_cpu = self._device.type == "cpu" and self.dtype == torch.float32
        if on_cpu and len(x.shape) == 4 and not is_keras_layer(model):
            self._order = _CHANNELS_LAST

    @property
    def result_shares_device(self) -> bool:
        return self._home.type == self._device.type

    @property
    def runs_on_host(self) -> bool:
        return self._device.type == "cpu"

    def trace(self, shape: Sequence[int], axes: Collection[int]) -> ImageTrace:
        def trace_in(order: Sequence[int]) -> ImageTrace:
            run, result = self._trace_run(self._model, [self._blank(shape, order)])
            trace = trace_of(run, axes)
            if isinstance(result, TraceFailure):
                failure = trace.first_refusal and FailureAfterRefusal(trace.first_refusal)
                raise failure or result from result.__cause__
            return trace

        try:
            trace = trace_in(self._order)
        except TraceFailure:
            if not self._give_up_layout():
                raise
            return self.trace(shape, axes)
        is_in_doubt = trace.writes_in_place and self._order != self._own_order
        if is_in_doubt and not self._has_compared_orders:
            self._has_compared_orders = True
            if find_difference(own := trace_in(self._own_order), trace):
                self._order, trace = self._own_order, own
        self._output_dtypes = trace.output_dtypes
        return trace

    def record(
        self, call: Callable[..., Any], runners: Sequence[Any], axes: Collection[int]
    ) -> Recorded:
        run, result = self._trace_run(call, [each.whole_input() for each in runners])
        if isinstance(result, TraceFailure):
            raise Unstageable(str(result)) from result.__cause__
        translation = Translation(run, axes, len(self.padding.shape))
        self._output_dtypes = [each.dtype for each in run.results]
        return Recorded(translation.program, translation.inputs, translation.stores(), result)

    def _trace_run(
        self, call: Callable[..., Any], blanks: Sequence[torch.Tensor]
    ) -> tuple[TracedRun, Any]:
        """The ops that ran, and either the result with numbers in it or a `TraceFailure`."""
        layers = LayersSeen()
        with InterruptDeferred(), layers.watching(), without_data(), torch.no_grad():
            recorder = OpRecorder(lambda: layers.current)
            fakes = [recorder.new_input(each, self._device) for each in blanks]
            try:
                with recorder.recording():
                    result = call(*fakes)
            except NotBuilt:
                raise
            except Exception as error:
                (failure := layers.failure(error)).__cause__ = error
                return recorder.finish([]), failure
            for leaf in flatten(result):
                if not isinstance(leaf, torch.Tensor):
                    why = f"the model returns a {type(leaf).__name__} that is no tensor"
                    return recorder.finish([]), TraceFailure(why)
            return recorder.finish(flatten(result)), rebuild(result, itertools.count())

    def _blank(self, shape: Sequence[int], order: Sequence[int]) -> torch.Tensor:
        return torch.empty_permuted(tuple(shape), tuple(order), dtype=self.dtype, device="meta")

    def whole_input(self) -> torch.Tensor:
        """Its layout, without data."""
        return self._blank(self.padding.shape, self._own_order)

    @contextlib.contextmanager
    def slab_ops(self, spill: Spill) -> Iterator[SlabOps]:
        with internals.without_autocast():  # its casts are in the program
            yield TorchSlabOps(spill)

    def _give_up_layout(self) -> bool:
        changed = self._order != self._own_order
        self._order = self._own_order
        return changed

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with torch.no_grad(), any_input_size():
            yield

    def read(self, source: Index) -> torch.Tensor:
        """Always a copy: a model may write into its input, and the next tile overlaps this one."""
        source, picks = self.padding.resolve(source)
        is_shared = isinstance(part := self._x[source], torch.Tensor)
        if not is_shared:
            part = torch.from_numpy(np.array(part, dtype=np.dtype(part.dtype).newbyteorder("=")))
        for axis, positions in picks.items():
            part = part.index_select(axis, torch.as_tensor(positions, device=part.device))
        layout = torch.channels_last if self._order is _CHANNELS_LAST else torch.preserve_format
        return dense_in(self._order, part.to(self._device, copy=is_shared, memory_format=layout))

    def call(self, source: Index) -> Any:
        try:
            return self._model(self.read(source))
        except RuntimeError:
            if not self._give_up_layout():
                raise
        return self._model(self.read(source))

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
