"""Follows a torch model, or a Keras model on torch, through a run on fake tensors."""

import contextlib
import logging
import re
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from slimskip.backends.torch import internals
from slimskip.structures import flatten, rebuild
from slimskip.tiling.layers_seen import FailureAfterRefusal, LayersSeen, NotBuilt, TraceFailure
from slimskip.tiling.torch import rules
from slimskip.tiling.torch.known import SMALL_CONSTANT, Constants, Values, blank, is_fake
from slimskip.tiling.torch.memory import MemoryCount
from slimskip.tiling.trace import RANDOM, Lines, Refusal, Step, Trace, Value, level_dims

# These come and go with a tensor's strides, so two traces need not agree on them.
_LAYOUT_OPS = {"alias", "detach", "clone", "view", "_unsafe_view", "_reshape_alias", "expand"}
_SIZE_ARGUMENTS = {"size", "output_size", "end", "repeats"}
_FILLS = re.compile(r"(new_)?(zeros|ones|full|empty)")


def trace_torch(
    model: Callable[[Any], Any],
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    layout: torch.memory_format,
    axes: Collection[int],
) -> Trace:
    trace, layers = Trace(shape, dtype.itemsize, axes), LayersSeen()
    try:
        with layers.watching(), _without_data():
            image = torch.empty(tuple(shape), dtype=dtype, device=device)
            image = image.clone(memory_format=layout)
            with _Follower(trace, layers, image) as follower:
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
    return trace


@contextlib.contextmanager
def _without_data() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        # A failed op is reported by its exception, and needs no traceback in the log as well.
        log = logging.getLogger(internals.FAKE_TENSORS)
        stack.callback(setattr, log, "disabled", log.disabled)
        log.disabled = True
        if internals.COMPILER in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # A kernel of the user's own would otherwise be launched on a null pointer, unseen.
        stack.enter_context(
            internals.patch_fake_config(fake_tensor_allow_unsafe_data_ptr_access=False)
        )
        # Only in inference mode do `linear`, `pad` and the norms arrive whole.
        stack.enter_context(torch.inference_mode())
        stack.enter_context(
            internals.fake_mode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        )
        yield


class _Follower(internals.dispatch_mode.get()):  # type: ignore[misc]
    def __init__(self, trace: Trace, layers: LayersSeen, image: torch.Tensor) -> None:
        super().__init__()
        self._trace = trace
        self._layers = layers
        self.values, self._constants = Values(), Constants()
        self.values.set(image, trace.image)
        self._memory = MemoryCount(image)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":
            return func(*args, **kwargs)
        if func is torch.ops.aten.repeat_interleave.self_Tensor and _is_known_number(args[1]):
            # Keras's upsampling before 3.16. Given a tensor, torch cannot tell the result's size.
            repeats = int(args[1])
            with self:
                return torch.repeat_interleave(args[0], repeats, *args[2:], **kwargs)
        op = func.overloadpacket.__name__ if func.namespace == "aten" else str(func.overloadpacket)
        rule = rules.find_rule(op)
        if rule is None and torch.Tag.pointwise in func.tags:
            rule = rules.elementwise
        if rule is None and internals.can_decompose(func)():
            with self:
                return func.decompose(*args, **kwargs)

        is_question = torch.Tag.data_dependent_output in func.tags
        if is_question and (answer := self._constants.compute(func, args, kwargs)) is not None:
            return answer
        arguments, written = _name_arguments(func, args, kwargs)
        # A real tensor is a counter or a running statistic, which must stay as it is.
        result = written[0] if written and not is_fake(written[0]) else func(*args, **kwargs)
        tensors = [leaf for leaf in flatten(result) if isinstance(leaf, torch.Tensor)]
        for tensor in written:
            self._constants.forget(tensor)
            if not any(tensor is each for each in tensors):  # an op need not return what it writes
                tensors.append(tensor)
        if tensors and not written:
            self._constants.follow(func, args, kwargs, tensors)
        if tensors:
            self._follow(func, op, rule, arguments, tensors, written)
            if not func.is_view:
                in_use = self._memory.during(op, arguments, tensors)
                self._trace.peak_bytes = max(self._trace.peak_bytes, in_use)
        return result

    def _follow(
        self,
        func: Any,
        op: str,
        rule: rules.Rule | None,
        arguments: dict[str, Any],
        tensors: Sequence[torch.Tensor],
        written: Sequence[torch.Tensor],
    ) -> None:
        trace, where = self._trace, f"{self._layers.current}: `{op}`"
        read = {name: value for name, value in arguments.items() if name != "out"}
        fills = bool(_FILLS.fullmatch(op))
        if fills:
            read.pop("self", None)  # it gives only its dtype
        named = rebuild(read, (self._wrap(leaf) for leaf in flatten(read)))
        inputs = rules.values_in(named)
        outputs = [blank(tensor) for tensor in tensors]
        derived = any(value.derived for value in inputs)

        def place(output: Value) -> Lines:
            if rule is None and torch.Tag.nondeterministic_seeded in func.tags:
                raise Refusal(RANDOM)
            if not derived:
                return {}
            numbered = named | {"output_number": outputs.index(output)}
            return (rule or rules.refuse)(trace, op, numbered, output)

        trace.follow(where, inputs, outputs, place)
        broadcasts = fills or rule is rules.elementwise
        for tensor, output in zip(tensors, outputs, strict=True):
            if broadcasts and not derived:
                output.level_dims = level_dims(inputs, len(output.shape))
            if any(tensor is each for each in written):
                self.values.write(tensor, output, where)
            else:
                self.values.add(tensor, output)
        if op not in _LAYOUT_OPS:
            signature = [
                _fingerprint(leaf, any_shape=broadcasts or op in ("cat", "stack"))
                for name, value in named.items()
                if not ((derived or broadcasts) and name in _SIZE_ARGUMENTS)
                for leaf in flatten(value)
            ]
            if op == "lift_fresh" and arguments["self"].numel() <= SMALL_CONSTANT:
                signature.append(_contents(arguments["self"]))
            trace.steps.append(Step(where, (op, signature), outputs))

    def _wrap(self, leaf: Any) -> Any:
        return self.values.of(leaf) if isinstance(leaf, torch.Tensor) else leaf


def _is_known_number(tensor: torch.Tensor) -> bool:
    return tensor.numel() == 1 and getattr(tensor, "constant", tensor) is not None


def _name_arguments(func: Any, args: Any, kwargs: Any) -> tuple[dict[str, Any], list[torch.Tensor]]:
    """All arguments by name, with their defaults, and the tensors that the op writes into."""
    named, written = {}, []
    for index, argument in enumerate(internals.schema(func).arguments):
        given = args[index] if index < len(args) else kwargs.get(argument.name)
        named[argument.name] = argument.default_value if given is None else given
        if argument.alias_info is not None and argument.alias_info.is_write:
            written += flatten(given)
    return named, written


def _fingerprint(leaf: Any, any_shape: bool) -> str:
    if isinstance(leaf, Value):
        return "tensor" if any_shape or leaf.derived else repr(leaf.shape)
    return repr(leaf)


def _contents(constant: torch.Tensor) -> str:
    with internals.without_dispatch_modes():
        return repr(constant.tolist())
