"""Follows a torch model, or a Keras model on torch, through a run on fake tensors."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from slimskip.backends.algorithms.tracing.trace import (
    RANDOM,
    Lines,
    Refusal,
    Step,
    Trace,
    Value,
    level_dims,
)
from slimskip.backends.layers_seen import FailureAfterRefusal, LayersSeen, NotBuilt, TraceFailure
from slimskip.backends.structures import flatten, rebuild
from slimskip.backends.torch import internals
from slimskip.backends.torch.ops import reach
from slimskip.backends.torch.tracing.following import Call, Follower, without_data
from slimskip.backends.torch.tracing.known import SMALL_CONSTANT, Makers, Values, blank
from slimskip.backends.torch.tracing.memory import MemoryCount

# These come and go with a tensor's strides, so two traces need not agree on them.
_LAYOUT_OPS = {"alias", "detach", "clone", "view", "_unsafe_view", "_reshape_alias", "expand"}
_SIZE_ARGUMENTS = {"size", "output_size", "end", "repeats"}
_FILLS = re.compile(r"(new_)?(zeros|ones|full|empty)")


def trace_torch(
    model: Callable[[Any], Any],
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    order: Sequence[int],
    axes: Collection[int],
) -> Trace:
    """`order` is that of the image's dimensions in memory."""
    trace, layers = Trace(shape, dtype.itemsize, axes), LayersSeen()
    try:
        with layers.watching(), without_data():
            image = torch.empty_permuted(tuple(shape), tuple(order), dtype=dtype, device=device)
            with (follower := _Tracer(trace, layers, image)).following():
                result = model(image)
    except NotBuilt:
        raise
    except Exception as error:
        if trace.first_refusal:
            raise FailureAfterRefusal(trace.first_refusal) from error
        raise layers.failure(error) from error
    for leaf in flatten(result):
        if not isinstance(leaf, torch.Tensor):
            raise TraceFailure(f"the model returns a {type(leaf).__name__} that is no tensor")
        trace.outputs.append(follower.values.of(leaf))
        trace.output_dtypes.append(leaf.dtype)
    trace.steps.append(Step("the model's result", follower.makers_of(result), ()))
    return trace


class _Tracer(Follower):
    def __init__(self, trace: Trace, layers: LayersSeen, image: torch.Tensor) -> None:
        super().__init__()
        self._trace = trace
        self._layers = layers
        self.values = Values()
        self.values.set(image, trace.image)
        self._memory, self._makers = MemoryCount(image), Makers()

    def makers_of(self, nest: Any) -> list[int | None]:
        return [self._makers.of(leaf) for leaf in flatten(nest) if isinstance(leaf, torch.Tensor)]

    def follow(self, call: Call) -> None:
        self._place(call)
        if not call.func.is_view:
            in_use = self._memory.during(call.op, call.arguments, call.tensors)
            self._trace.peak_bytes = max(self._trace.peak_bytes, in_use)

    def _place(self, call: Call) -> None:
        func, op, rule, _, _, arguments, tensors, written = call
        trace, where = self._trace, f"{self._layers.current}: `{op}`"
        read = {name: value for name, value in arguments.items() if name != "out"}
        fills = bool(_FILLS.fullmatch(op))
        if fills:
            read.pop("self", None)  # it gives only its dtype
        named = rebuild(read, (self._wrap(leaf) for leaf in flatten(read)))
        inputs = reach.values_in(named)
        outputs = [blank(tensor) for tensor in tensors]
        derived = any(value.derived for value in inputs)

        def place(output: Value) -> Lines:
            if rule is None and torch.Tag.nondeterministic_seeded in func.tags:
                raise Refusal(RANDOM)
            if not derived:
                return {}
            numbered = named | {"output_number": outputs.index(output)}
            return (rule or reach.refuse)(trace, op, numbered, output)

        trace.follow(where, inputs, outputs, place)
        broadcasts = fills or rule is reach.elementwise
        for tensor, output in zip(tensors, outputs, strict=True):
            if broadcasts and not derived:
                output.level_dims = level_dims(inputs, len(output.shape))
            if any(tensor is each for each in written):
                self.values.write(tensor, output, where)
            else:
                self.values.add(tensor, output)
        trace.writes_in_place |= bool(written)
        makers = self.makers_of(read)
        if op in _LAYOUT_OPS:
            self._makers.set(tensors, makers[0])
        else:
            if not func.is_view:
                self._makers.set(tensors, len(trace.steps))
            signature = [
                _fingerprint(leaf, any_shape=broadcasts or op in ("cat", "stack"))
                for name, value in named.items()
                if not ((derived or broadcasts) and name in _SIZE_ARGUMENTS)
                for leaf in flatten(value)
            ]
            if op == "lift_fresh" and arguments["self"].numel() <= SMALL_CONSTANT:
                signature.append(_contents(arguments["self"]))
            trace.steps.append(Step(where, (op, signature, makers), outputs))

    def _wrap(self, leaf: Any) -> Any:
        return self.values.of(leaf) if isinstance(leaf, torch.Tensor) else leaf


def _fingerprint(leaf: Any, any_shape: bool) -> str:
    if isinstance(leaf, Value):
        return "tensor" if any_shape or leaf.derived else repr(leaf.shape)
    return repr(leaf)


def _contents(constant: torch.Tensor) -> str:
    with internals.without_dispatch_modes():
        return repr(constant.tolist())
