"""Runs tiles through a Keras model on TensorFlow, or any function of a tensor."""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from slimskip.backends.algorithms.slabs.executor import Index, SlabOps
from slimskip.backends.algorithms.slabs.padding import Padding
from slimskip.backends.algorithms.slabs.spilling import Spill
from slimskip.backends.algorithms.tracing.building import Builder, Recorded, Unstageable
from slimskip.backends.algorithms.tracing.trace import ImageTrace
from slimskip.backends.buffers import aligned_bytes
from slimskip.backends.layers_seen import TraceFailure, any_input_size
from slimskip.backends.structures import flatten, rebuild
from slimskip.backends.tensorflow.internals import pause_tape
from slimskip.backends.tensorflow.slabs.nodes import NodeMaker
from slimskip.backends.tensorflow.slabs.ops import TensorFlowSlabOps
from slimskip.backends.tensorflow.tracing.graph import GraphReader, as_graph, trace_graph
from slimskip.backends.tensorflow.tracing.proof import trace_tensorflow


class TensorFlowRunner:
    channels_last = True

    def __init__(self, model: Callable[[Any], Any], x: Any, device: Any) -> None:
        if not tf.executing_eagerly():
            raise RuntimeError(
                "`tiled` traces the model itself, so call it outside `tf.function`. "
                "Received: a call inside one"
            )
        self._model = model
        self._x, self.padding = x, Padding(x.shape, {})
        self._device = device
        self.dtype = self.read((slice(0, 1),) * len(x.shape)).dtype
        self._output_dtypes: list[Any] = []
        self._traced_shape: tuple[int, ...] | None = None
        self._function: Any = None

    @property
    def runs_on_host(self) -> bool:
        return not tf.config.get_visible_devices("GPU") or "CPU" in str(self._device).upper()

    result_shares_device = runs_on_host

    def _placed(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if self._device is None else tf.device(self._device)

    def trace(self, shape: Sequence[int], axes: Collection[int]) -> ImageTrace:
        with self._placed():
            trace, self._function = trace_tensorflow(self._model, shape, self.dtype, axes)
        self._traced_shape, self._output_dtypes = tuple(shape), trace.output_dtypes
        return trace

    def record(
        self, call: Callable[..., Any], runners: Sequence[Any], axes: Collection[int]
    ) -> Recorded:
        specs = [tf.TensorSpec(runner.padding.shape, runner.dtype) for runner in runners]
        try:
            with self._placed():
                function, owners, result, _ = trace_graph(call, specs)
        except TraceFailure as failure:
            raise Unstageable(str(failure)) from failure
        builder, rank = Builder(), len(self.padding.shape)
        reader, maker, inputs = GraphReader(), NodeMaker(builder), []
        arguments = list(map(reader.value_of, function.inputs))
        for value in arguments[: len(specs)]:
            own = axes if len(value.shape) == rank else ()
            inputs.append(builder.given(value.shape, value.dtype.size, value.dtype, own))
            maker.nodes[value] = inputs[-1]
        for value, tensor in zip(arguments[len(specs) :], function.captured_inputs, strict=True):
            maker.give(value, tensor)
        for op in reader.computations(function.graph, owners):
            maker.add(op)
        results = [maker.nodes[reader.value_of(leaf)] for leaf in flatten(result)]
        outputs = [builder.output(node, lambda given, _: given[0]) for node in results]
        self._output_dtypes = [node.dtype for node in outputs]
        structure = rebuild(result, itertools.count())
        return Recorded(builder.finish(outputs), inputs, maker.given, structure)

    def slab_ops(self, spill: Spill) -> contextlib.AbstractContextManager[SlabOps]:
        return contextlib.nullcontext(TensorFlowSlabOps(spill))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with pause_tape(), self._placed(), any_input_size():
            yield

    def read(self, source: Index) -> Any:
        source, picks = self.padding.resolve(source)
        part = self._x[source]
        if not tf.is_tensor(part):
            part = np.asarray(part, dtype=np.dtype(part.dtype).newbyteorder("="))
        for axis, positions in picks.items():
            part = tf.gather(part, positions, axis=axis)
        return tf.convert_to_tensor(part)

    def call(self, source: Index) -> Any:
        tile = self.read(source)
        if tuple(tile.shape) != self._traced_shape:
            return self._model(tile)
        # A graph frees each tensor after its last use. An eager Keras model keeps them all.
        if self._function is None:
            self._function = as_graph(self._model, [tf.TensorSpec.from_tensor(tile)])
        return self._function(tile)

    def blank_output(self, number: int, shape: Sequence[int]) -> Any:
        return tf.zeros(shape, self._output_dtypes[number])

    def allocate(self, shape: Sequence[int], like: Any) -> Any:
        """On the host, and aligned so that TensorFlow can adopt it without a copy."""
        dtype = self.to_numpy(like).dtype
        return aligned_bytes(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    def to_numpy(self, tensor: Any) -> Any:
        return np.asarray(tensor)

    def store(self, array: Any, target: Index, tensor: Any) -> None:
        array[target] = self.to_numpy(tensor)

    def finish(self, array: Any) -> Any:
        if not tf.is_tensor(self._x):
            return array
        # DLPack knows fewer dtypes than both sides do, so the bits travel as integers.
        bits = array.view(f"i{array.dtype.itemsize}") if array.dtype.kind == "V" else array
        with tf.device("CPU:0"):
            tensor = tf.experimental.dlpack.from_dlpack(bits.__dlpack__())
            return tensor if bits is array else tf.bitcast(tensor, tf.as_dtype(array.dtype))
