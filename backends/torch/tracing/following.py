"""Running a torch model on fake tensors, and seeing each op at the level of its rule."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from slimskip.backends.structures import flatten
from slimskip.backends.torch import internals
from slimskip.backends.torch.internals import is_fake
from slimskip.backends.torch.ops import reach
from slimskip.backends.torch.tracing.known import Constants


class Call(NamedTuple):
    """`arguments` are by name, with defaults. `tensors` are the results, and all `written`."""

    func: Any
    op: str
    rule: reach.Rule | None
    args: Sequence[Any]
    kwargs: dict[str, Any]
    arguments: dict[str, Any]
    tensors: Sequence[torch.Tensor]
    written: Sequence[torch.Tensor]


@contextlib.contextmanager
def without_data() -> Iterator[None]:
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
        stack.enter_context(internals.fake_mode(allow_non_fake_inputs=True))
        yield


class _PastTheDispatcher(TorchFunctionMode):
    """Two uses of a real tensor are not ops. One would put a fake tensor in a weight's place."""

    def __init__(self, constants: Constants) -> None:
        super().__init__()
        self._constants = constants

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.tolist and not is_fake(args[0]):
            return func(self._constants.present_value(args[0]))
        if func == torch.Tensor.data.__set__ and not is_fake(args[0]):  # type: ignore[attr-defined]
            old, new = args
            if (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
                raise RuntimeError("it gives a weight another shape, dtype or device")
            with torch.no_grad():
                old.copy_(new)
            return None
        return func(*args, **(kwargs or {}))


class Follower(internals.dispatch_mode.get()):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._constants = Constants()

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with self, _PastTheDispatcher(self._constants):
            yield

    def follow(self, call: Call) -> None:
        raise NotImplementedError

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
        rule = reach.find_rule(op)
        if rule is None and torch.Tag.pointwise in func.tags:
            rule = reach.elementwise
        if rule is None and internals.can_decompose(func)():
            with self:
                return func.decompose(*args, **kwargs)

        is_question = torch.Tag.data_dependent_output in func.tags
        if is_question and (answer := self._constants.compute(func, args, kwargs)) is not None:
            return answer
        if is_question:
            args = [x if is_fake(x) else self._constants.present_value(x) for x in args]
        arguments, written = _name_arguments(func, args, kwargs)
        # A real tensor is a counter or a running statistic, which must stay as it is.
        result = written[0] if written and not is_fake(written[0]) else func(*args, **kwargs)
        tensors = [leaf for leaf in flatten(result) if isinstance(leaf, torch.Tensor)]
        if written:
            self._constants.write(func, args, kwargs, written)
        for tensor in written:
            if not any(tensor is each for each in tensors):  # an op need not return what it writes
                tensors.append(tensor)
        if tensors and not written:
            self._constants.follow(func, args, kwargs, tensors)
        if tensors:
            self.follow(Call(func, op, rule, args, kwargs, arguments, tensors, written))
        return result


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
