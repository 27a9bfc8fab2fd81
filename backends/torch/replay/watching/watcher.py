"""A dispatch mode that changes no op's result, and that no interrupt leaves behind."""

import functools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from slimskip.backends.interrupts import Temporary
from slimskip.backends.torch import internals
from slimskip.backends.torch.ops.traits import Traits, traits_of
from slimskip.backends.torch.replay.conditions import under_autocast

_TRAITS: dict[int, tuple[Any, Traits]] = {}  # by id, since an op's own hash is slow
# torch's flags serve all threads. The last watcher to end puts back those that the first one found.
_ids_of_all_threads: set[int] = set()
_flags_before_all: dict[str, bool] = {}


class Watcher(Temporary, internals.DispatchMode):
    """Enter it to have `watch` run each op."""

    supports_higher_order_operators = True
    watches_views = False  # with gradients on, half of all ops are views that need no watching

    def __init__(self) -> None:
        super().__init__()
        self.is_on = False
        self._flags_outside: dict[str, bool] = {}

    def watch(self, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def note_access(self, tensor: Tensor, is_for_numpy: bool) -> None:
        """Other code is about to get the address of this tensor's memory."""

    def note_function(self, context: Any) -> None:
        """The custom autograd function of this new context is about to run."""

    def note_handover(self, types: Any) -> None:
        """One of these subclasses is about to run an op in its own way."""

    def begin(self) -> None:
        _report_accesses()
        _report_functions()
        _mend_pinverse()
        for stale in [each for each in _all_watchers() if not each.is_on]:
            _take_off(stale)
        self._flags_outside, self.is_on = internals.mode_flags(), True
        if not _ids_of_all_threads:
            _flags_before_all.update(self._flags_outside)
        _ids_of_all_threads.add(id(self))
        internals.DispatchMode.__enter__(self)

    def end(self, failed: bool) -> None:
        self.is_on = False
        _take_off(self)
        internals.set_mode_flags(self._flags_outside)
        _ids_of_all_threads.discard(id(self))
        if self._flags_outside and not _ids_of_all_threads:
            internals.set_mode_flags(_flags_before_all)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(map(internals.has_own_ops, types)):
            self.note_handover(types)
            return NotImplemented  # the subclass turns it into ops on plain tensors
        # A fake tensor is asked where it is. An interrupt of torch's may put an ended mode back.
        if (types and op is torch.ops.prim.device.default) or not self.is_on:
            _restore_lazy_signs()
            return op(*args, **kwargs or {})
        known = _TRAITS.get(id(op))
        if known is None:
            known = _TRAITS[id(op)] = op, traits_of(op)
        traits = known[1]
        if traits.is_plain_view and not self.watches_views and torch.is_grad_enabled():
            return traits.run(*args, **kwargs) if kwargs else traits.run(*args)
        _restore_lazy_signs()
        if traits.called_as and (dtypes := internals.autocast_inside(traits.called_as)):
            # torch turns autocast off inside a mode too.
            traits = traits._replace(run=partial(under_autocast, dtypes, traits.run))
        return self.watch(traits, args, kwargs or {})


internals.hide_from_compiler(Watcher.__torch_dispatch__)


def _restore_lazy_signs() -> None:
    """torch turns them off inside a mode, but kernels such as `pinv` count on them."""
    internals.set_excluded.call(internals.CONJUGATE, False)
    internals.set_excluded.call(internals.NEGATIVE, False)


@functools.cache
def _mend_pinverse() -> object:
    """A CPU's autocast is off in it and on in `linalg.pinv`, and a mode gets one op for both."""

    def pinverse(matrix: Tensor, rcond: float = 1e-15) -> Any:
        if not (matrix.is_cpu and torch.is_autocast_enabled("cpu")):
            return torch.linalg.pinv(matrix, rcond)
        with torch.autocast("cpu", enabled=False):
            return torch.linalg.pinv(matrix.float() if matrix.itemsize == 2 else matrix, rcond)

    library = torch.library.Library("aten", "IMPL")
    library.impl("pinverse", pinverse, internals.FIRST_KEY_OF_MODES)
    return library  # the kernel lasts as long as this does


def _all_watchers() -> Iterator[Watcher]:
    modes = map(internals.mode_at, reversed(range(internals.mode_count())))
    return (mode for mode in modes if isinstance(mode, Watcher))


def watchers() -> list[Watcher]:
    """Those of this thread, the innermost first. One that is running an op is not among them."""
    return [each for each in _all_watchers() if each.is_on] if internals.mode_count() else []


def _take_off(watcher: Watcher) -> None:
    if any(each is watcher for each in _all_watchers()):
        above = list(iter(internals.pop_mode_of_user, watcher))
        for mode in reversed(above):
            internals.push_mode(mode)


class Paused(Temporary):
    """Hides ops from `watcher`. That is only possible if it `is_alone`, with no mode on top."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._count = watcher, internals.mode_count()
        self.is_alone = internals.mode_at(self._count - 1) is watcher

    def begin(self) -> None:
        if self.is_alone:
            internals.pop_mode_of_user()

    def end(self, failed: bool) -> None:
        if internals.mode_count() < self._count:
            internals.push_mode(self._watcher)


@functools.cache
def _report_functions() -> None:
    def reporting(context: Any) -> None:
        for watcher in watchers():
            watcher.note_function(context)

    internals.hide_from_compiler(reporting)
    BackwardCFunction.__init__ = reporting  # type: ignore[assignment,method-assign]


def _report_accesses() -> None:
    """Kernels in Triton, NumPy and other array libraries write through these, and run no op."""
    for name in ("data_ptr", "numpy", "__dlpack__"):
        if not hasattr(method := getattr(Tensor, name), "tells_slimskip"):
            setattr(Tensor, name, _reporting(method, name))


def _reporting(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    count, is_for_numpy = internals.mode_count.get(), name == "numpy"

    def reporting(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        if count() and (self.is_cpu or not is_for_numpy):
            for watcher in watchers():
                watcher.note_access(self, is_for_numpy)
        return method(self, *args, **kwargs)

    # Pickle must find it under the method's name.
    reporting.__module__, reporting.__qualname__ = "torch", f"Tensor.{name}"
    reporting.__name__, reporting.__doc__ = name, method.__doc__
    vars(reporting)["tells_slimskip"] = True
    internals.hide_from_compiler(reporting)
    return reporting
