"""The class of tensor that users get. Every use of it is put off, run in chunks, or makes it."""

import contextlib
import functools
import inspect
import itertools
import re
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from slimskip.backends.algorithms.rows.expression import NotRowWise
from slimskip.backends.torch import guards, internals
from slimskip.backends.torch.ops.traits import traits_of
from slimskip.backends.torch.replay.holding.layouts import layout_of
from slimskip.backends.torch.replay.holding.packing import are_of_checkpoint
from slimskip.backends.torch.replay.tracking import in_custom_function
from slimskip.backends.torch.replay.watching.tape import Tape
from slimskip.backends.torch.rows import calls, rules
from slimskip.backends.torch.rows.nodes import thread, thread_state
from slimskip.backends.torch.rows.rules import moving
from slimskip.backends.torch.rows.rules.op_call import OpCall, is_pending
from slimskip.backends.torch.rows.tensor import Deferred

# These read the memory without an op, and get an ordinary tensor.
_READERS = {
    *("numpy", "tolist", "data_ptr", "const_data_ptr", "untyped_storage", "storage", "is_shared"),
    *("__array__", "__dlpack__", "__cuda_array_interface__", "__repr__", "__format__"),
    *("__reduce_ex__", "__deepcopy__", "share_memory_", "apply_", "map_"),
}
_WATCHERS = {"register_hook", "retain_grad", "grad_fn", "grad", "backward"}
_QUESTIONS = {"size", "dim", "stride", "numel", "is_contiguous", "is_floating_point", "__len__"}
_VIEWS = {"T", "mT", "H", "mH", "real", "data"}

_DDP, _DDP_SINK = "torch.nn.parallel.distributed", "_DDPSinkBackward"
_NEAR_FRAMES = 4  # up to the one that asked
_READS_ONLY_A_LAYOUT = re.compile(r"new_(zeros|ones|full|empty)|(zeros|ones|full|empty)_like")
_traits_of = functools.cache(traits_of)


class DeferredTensor(Deferred):
    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _on_call(func, types, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _on_op(op, args, kwargs or {})

    def as_subclass(self, cls: Any) -> Any:
        """torch does not hand this method to `__torch_function__`."""
        return _as_view(self).as_subclass(cls)


for _entry in (DeferredTensor.__torch_function__, DeferredTensor.__torch_dispatch__):
    internals.hide_from_compiler(_entry)


@functools.cache
def watch_assignments() -> object:
    """`other.data = deferred` takes its memory, and asks torch only this one question first."""
    op, library = internals.can_share_data.get(), torch.library.Library("aten", "IMPL")

    def can_share_data(target: Tensor, source: Tensor) -> Any:
        if isinstance(source, Deferred):
            source.make(None)
        with internals.without_dispatch(), internals.without_functions():
            return op(target, source)

    library.impl(op, can_share_data, internals.FIRST_KEY_OF_MODES)
    return library  # the kernel lasts as long as this does


def _on_call(func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "")
    is_getter = name == "__get__"
    if name in ("__get__", "__set__"):
        name = getattr(func.__self__, "__name__", None) or func.__self__.fget.__name__
    is_custom = in_custom_function() and not torch.is_inference_mode_enabled()
    is_idle = name in _QUESTIONS or (is_getter and name not in (*_READERS, *_WATCHERS, *_VIEWS))
    if is_idle and not is_custom:
        with internals.without_subclass_functions():
            return func(*args, **kwargs)
    with internals.without_subclass_functions():
        own = [x for x in internals.tree_leaves((args, kwargs)) if isinstance(x, Deferred)]
        if name in _READERS:
            return func(_for_reading(args[0]), *args[1:], **kwargs)
        if name in _WATCHERS and _is_a_watch(func, name, args):
            for each in own:
                each.memory.node.is_watched = True
        hooks = internals.saved_tensor_hooks(False)
        has_others = any(not issubclass(kind, Deferred) and kind is not Tensor for kind in types)
        # A kernel may come next in a custom function, but DistributedDataParallel only copies.
        needs_memory = has_others or (is_custom and name != "clone")
        needs_memory = needs_memory or are_of_checkpoint(hooks) or guards.transformed()
        if needs_memory or name == "detach_" or (name == "data" and not is_getter):
            for each in own:
                each.make(name)
        if not has_others:
            for each in own:
                _check_gradient(each)
            with _extending(hooks):
                return calls.run(func, args, kwargs)
        args, kwargs = internals.tree_map_only(Deferred, _as_view, (args, kwargs))
    return func(*args, **kwargs)  # for the other class to handle


def _as_view(tensor: Deferred) -> Tensor:
    """An ordinary tensor that shares its memory and its graph."""
    tensor.make(None)
    return tensor.view_as(tensor)


def _for_reading(tensor: Deferred) -> Tensor:
    with torch.enable_grad():
        plain = tensor.plain(None) if tensor.is_leaf else _as_view(tensor)
    vars(plain).update(vars(tensor))
    return plain


def _is_a_watch(func: Any, name: str, args: Any) -> bool:
    """FSDP's hooks only mark the start of backward, and DDP only asks whether there is a node."""
    if name == "grad_fn":
        callers = itertools.islice(traceback.walk_stack(inspect.currentframe()), _NEAR_FRAMES)
        return all(frame.f_globals.get("__name__") != _DDP for frame, _ in callers)
    if name == "register_hook":
        hook = getattr(args[1], "func", args[1])
        return not str(getattr(hook, "__module__", "")).startswith("torch.distributed.")
    return name != "grad" or func is torch.autograd.grad


def _check_gradient(tensor: Deferred) -> None:
    """Its gradient must take the plain way if a custom function or the user has changed that."""
    if not tensor.is_pending or not tensor.requires_grad or not torch.is_grad_enabled():
        return
    node, base = tensor.grad_fn, internals.base(tensor)
    if type(node).__name__ == _DDP_SINK:  # it hands gradients on as they are
        tensor.is_tracked = tensor.memory.node.needs_gradient = True
        return
    makers = [node, None if base is None else base.grad_fn]
    is_custom = any(
        isinstance(x, BackwardCFunction) and type(x).__name__ != _DDP_SINK for x in makers
    )
    if node is None or is_custom or not (tensor.is_tracked and tensor.memory.node.needs_gradient):
        tensor.memory.node.is_watched = True


@contextlib.contextmanager
def _extending(hooks: Any) -> Iterator[None]:
    """Ops may be put off in here. What autograd saves of them is kept from the user's hooks."""
    with contextlib.ExitStack() as stack:
        is_of_a_tape = hooks is not None and isinstance(getattr(hooks[0], "__self__", None), Tape)
        if hooks is not None and not is_of_a_tape and not are_of_checkpoint(hooks):
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*_sparing(*hooks)))
        with thread_state(defers=not thread.is_busy, is_busy=thread.is_busy):
            yield


def _sparing(pack: Callable[..., Any], unpack: Callable[..., Any]) -> tuple[Any, Any]:
    return (
        lambda x: x.detach() if is_pending(x) else [pack(x)],
        lambda x: x if isinstance(x, Deferred) else unpack(x[0]),
    )


def _on_op(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with internals.without_functions():
        own = [x for x in internals.tree_leaves((args, kwargs)) if isinstance(x, Deferred)]
        pending, traits = [x for x in own if x.is_pending], _traits_of(op)
        reshapes = traits.is_view and bool(traits.writes)  # in place
        is_view = traits.is_view and not reshapes and not traits.is_odd_view
        is_extending = thread.defers and internals.backward_pass() == -1
        if pending and (is_view or is_extending) and not torch.is_inference_mode_enabled():
            with contextlib.suppress(NotRowWise):
                call = OpCall(op, args, kwargs, pending[0].memory.owner, DeferredTensor)
                return moving.view(call) if is_view else rules.extend(call)
        if pending and _READS_ONLY_A_LAYOUT.fullmatch(traits.name):
            shape, strides, _, dtype = layout_of(args[0])
            with internals.without_dispatch():
                blank = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            with thread_state(defers=False, is_busy=True):
                options = kwargs | {"device": kwargs.get("device") or args[0].device}
                return op(blank, *args[1:], **options)
        if reshapes or traits.name in ("resize_", "resize_as_"):
            for each in own:
                each.make(traits.name)
            with internals.without_dispatch():
                return op(*args, **kwargs)
        plain = {id(each): each.plain(traits.name) for each in own}
        given = internals.tree_map_only(Deferred, lambda x: plain[id(x)], (args, kwargs))
        with thread_state(defers=False, is_busy=True):  # autograd knows nothing of these aliases
            result = op(*given[0], **given[1])
        return next((each for each in own if plain[id(each)] is result), result)


internals.break_graph_at(_on_call)
