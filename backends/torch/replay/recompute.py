"""Running user layers now, and again in backward, instead of keeping what they save.

The first run builds the real autograd graph, so every gradient route of the plain code exists:
closed-over tensors, auxiliary losses, tensor hooks, DDP and FSDP. Only the tensors that the graph
saves are dropped. When backward first asks for one, the function runs again from a snapshot of its
layers and random generators, and stops as soon as it has produced the last tensor still wanted.
Calls may nest.
"""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from slimskip.backends.frameworks import warn
from slimskip.backends.torch import internals
from slimskip.backends.torch.replay.state import Snapshot

Result = TypeVar("Result")

_USE_PLAIN = 'Use mode="plain" for this layer.'


def recompute(
    function: Callable[..., Result], layers: Iterable[nn.Module], *inputs: Tensor
) -> Result:
    """Return `function(*inputs)`, keeping only `inputs` for backward.

    `layers` are the torch modules or Keras layers that `function` calls. It must not change its
    inputs in place, and whatever it closes over must stay as it is until backward.
    """
    return Recomputer()(function, layers, *inputs)


class Recomputer:
    """`recompute` for the pieces of one forward pass, which save an input they share only once.

    That matters under saved-tensor hooks that copy, such as `save_on_cpu`.
    """

    def __init__(self) -> None:
        self._saved: dict[int, tuple[weakref.ref[Tensor], _Saved | _Derived]] = {}
        self._stand_ins: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}
        self._nested = False

    def __call__(
        self, function: Callable[..., Result], layers: Iterable[nn.Module], *inputs: Tensor
    ) -> Result:
        if not torch.is_grad_enabled():
            return function(*inputs)
        saved = [self._save(tensor) for tensor in inputs]
        was_nested, self._nested = self._nested, True
        try:
            if _thread.replaying:
                return _run_and_drop(function, inputs)
            frame = _Frame(function, list(map(_Held, inputs, saved)))
            return frame.run_first(list(layers), inputs)  # type: ignore[no-any-return]
        finally:
            self._nested = was_nested

    def replace(self, tensor: Tensor, stand_in: Tensor) -> None:
        """If `tensor` becomes an input, save `stand_in`, which has the same values."""
        if not self._nested:
            self._stand_ins[id(tensor)] = (weakref.ref(tensor), stand_in)

    def derive(self, function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        """`function(tensor)`, for a cheap, pure function whose result backward makes again."""
        result = function(tensor)
        if torch.is_grad_enabled() and not self._nested:
            derived = _Derived(function, _Held(tensor, self._save(tensor)), result.dtype)
            self._saved[id(result)] = (weakref.ref(result), derived)
        return result

    def _save(self, tensor: Tensor) -> "_Saved | _Derived":
        if self._nested:  # a replay of the enclosing call has to save the same things again
            return _Saved(tensor)
        source = _look_up(self._stand_ins, tensor, tensor)
        saved = _look_up(self._saved, source, None) or _Saved(source)
        self._saved[id(source)] = (weakref.ref(source), saved)
        return saved

    def close(self) -> None:
        """End the forward pass. From here on, an input lives only as long as its readers."""
        self._saved.clear()
        self._stand_ins.clear()
        self._nested = True


def _run_and_drop(function: Callable[..., Result], inputs: Sequence[Tensor]) -> Result:
    """A call inside a replay, whose graph is thrown away: what it saves lasts until it returns."""
    kept: list[Tensor] = []

    def pack(tensor: Tensor) -> int:
        kept.append(tensor)
        return len(kept) - 1

    try:
        with saved_tensors_hooks(pack, kept.__getitem__):
            return function(*inputs)
    finally:
        kept.clear()


def _look_up(table: dict[int, Any], tensor: Tensor, default: Any) -> Any:
    """By identity: an id alone may be that of a tensor since freed."""
    reference, found = table.get(id(tensor), (None, None))
    return found if reference is not None and reference() is tensor else default


class _Thread(threading.local):
    replaying = False
    turn: threading.Event | None = None  # set once the outermost run in this thread has ended


_thread = _Thread()
_locks: dict[torch.device, threading.Lock] = {}


@contextlib.contextmanager
def _taking_turn(device: torch.device, begun_in: threading.Event | None = None) -> Iterator[None]:
    """Threads share the generators and the layers, so their runs must not overlap."""
    # A layer that calls `autograd.grad` waits, lock in hand, for the device's backward thread.
    if _thread.turn is not None or (begun_in is not None and not begun_in.is_set()):
        yield
        return
    with _locks.setdefault(device, threading.Lock()):
        turn = _thread.turn = threading.Event()
        try:
            yield
        finally:
            turn.set()
            _thread.turn = None


class _Enough(BaseException):
    """Ends a replay early. No `Exception`, which Keras and user code would catch."""


class _Slot:
    """What autograd holds in place of a saved tensor."""

    __slots__ = ("__weakref__", "signature", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.signature = _signature(tensor)
        self.tensor: Tensor | None = tensor.detach()
        self.version = internals.version(tensor)

    def read(self) -> Tensor:
        assert self.tensor is not None
        if internals.version(self.tensor) != self.version:
            raise RuntimeError(
                "One of the variables needed for gradient computation has been modified by an "
                f"inplace operation. Received: a tensor of shape {tuple(self.tensor.shape)} at "
                f"version {internals.version(self.tensor)}; expected version {self.version}"
            )
        return self.tensor


def _signature(tensor: Tensor) -> tuple[object, ...]:
    return None if tensor.is_nested else tensor.shape, tensor.dtype


class _Saved:
    """A tensor, saved as autograd would save it: through the outer saved-tensor hooks, if any."""

    __slots__ = ("_packed", "_slot", "_unpack")

    def __init__(self, tensor: Tensor) -> None:
        if tensor.is_inference():
            raise RuntimeError(
                "Inference tensors cannot be saved for backward. Clone the input outside "
                "`inference_mode`. Received: a tensor that was made under it"
            )
        hooks = internals.saved_tensor_hooks(False)
        self._slot: _Slot | None = None if hooks else _Slot(tensor)
        if hooks:
            pack, self._unpack = hooks
            self._packed = pack(tensor.detach())

    def read(self) -> Tensor:
        if self._slot is None:  # an outer checkpoint hands a tensor over only once
            self._slot = _Slot(self._unpack(self._packed))
        return self._slot.read()


class _Derived:
    def __init__(
        self, function: Callable[[Tensor], Tensor], held: "_Held", dtype: torch.dtype
    ) -> None:
        self._function, self._held, self._dtype = function, held, dtype
        self._result: Tensor | None = None

    def read(self) -> Tensor:
        if self._result is None:
            self._result = self._function(self._held.get().detach().to(self._dtype))
        return self._result


class _Held:
    """An input, to be handed to a replay as the first run got it."""

    __slots__ = ("device", "dtype", "needs_gradient", "saved", "strides")

    def __init__(self, tensor: Tensor, saved: _Saved | _Derived) -> None:
        self.saved = saved
        self.device, self.dtype = tensor.device, tensor.dtype
        self.needs_gradient = tensor.requires_grad
        # The layout decides which element gets which random number.
        dense = tensor.layout == torch.strided and not tensor.is_nested
        self.strides = tensor.stride() if dense else None

    def get(self) -> Tensor:
        tensor = self.saved.read().detach()
        if self.strides is not None and (
            tensor.stride() != self.strides or tensor.dtype != self.dtype
        ):
            pattern = torch.empty_strided(tensor.shape, self.strides, device="meta")
            tensor = torch.empty_like(pattern, dtype=self.dtype, device=self.device).copy_(tensor)
        return tensor.requires_grad_(self.needs_gradient)


class _Frame:
    """One call of `recompute`. It lives as long as the graph holds one of its slots."""

    def __init__(self, function: Callable[..., Any], held: Sequence[_Held]) -> None:
        self.function = function
        self.held = held
        self.device = held[0].device if held else torch.device("cpu")
        self.slots: list[weakref.ref[_Slot]] = []
        self.snapshot: Snapshot | None = None
        self.fingerprint: Tensor | None = None
        self.turn: threading.Event | None = None

    def run_first(self, layers: list[nn.Module], inputs: Sequence[Tensor]) -> Any:
        with _taking_turn(self.device):
            self.turn = _thread.turn
            snapshot = _snapshot_type(layers)(layers, inputs)
            with snapshot.watching(), saved_tensors_hooks(self._pack, self._unpack):
                result = self.function(*inputs)
        if snapshot.obstacle and self.slots:
            warn(
                f"{snapshot.obstacle}, so its activations are kept instead of recomputed. "
                "Results are unchanged."
            )
        if snapshot.obstacle or snapshot.initialising:
            return result
        self.snapshot = snapshot
        if snapshot.drew_numbers:
            self.fingerprint = _fingerprint(result)
        for reference in self.slots:
            if slot := reference():
                slot.tensor = None
        return result

    def _pack(self, tensor: Tensor) -> _Slot:
        slot = _Slot(tensor)
        self.slots.append(weakref.ref(slot))
        return slot

    def _unpack(self, slot: _Slot) -> Tensor:
        if slot.tensor is None:
            self._replay()
        tensor = slot.read()
        if self.snapshot is not None:
            slot.tensor = None
        return tensor

    def _replay(self) -> None:
        snapshot = self.snapshot
        assert snapshot is not None
        inputs = [held.get() for held in self.held]
        slots = [reference() for reference in self.slots]
        wanted = max(index for index, slot in enumerate(slots) if slot is not None) + 1
        count = 0

        def refill(tensor: Tensor) -> Tensor | None:
            nonlocal count
            slot = slots[count] if count < wanted else None
            count += 1
            detached = tensor.detach()
            if slot is not None:
                if slot.signature != _signature(tensor):
                    raise _diverged(f"{_signature(tensor)} in place of {slot.signature}")
                slot.tensor, slot.version = detached, internals.version(tensor)
            if count == wanted and self.fingerprint is None:
                raise _Enough
            # A layer that takes a gradient inside its forward reads what it has just saved.
            return detached

        with _taking_turn(self.device, self.turn), snapshot.restored(), torch.enable_grad():
            was_replaying, _thread.replaying = _thread.replaying, True
            try:
                with contextlib.suppress(_Enough), saved_tensors_hooks(refill, lambda kept: kept):
                    result = self.function(*inputs)
                    if count != len(slots):
                        raise _diverged(f"{count} saved tensors in place of {len(slots)}")
                    self._check_draws(snapshot, result)
            finally:
                _thread.replaying = was_replaying

    def _check_draws(self, snapshot: Snapshot, result: Any) -> None:
        if self.fingerprint is None or snapshot.drew_the_same():
            return
        if not torch.allclose(self.fingerprint, _fingerprint(result), rtol=1e-6, equal_nan=True):
            raise RuntimeError(
                "Another thread drew from the random generator while a layer was using it, so "
                "the layer's numbers cannot be drawn again for backward. Give that thread its own "
                f"`torch.Generator`. Or: {_USE_PLAIN}"
            )


def _diverged(received: str) -> RuntimeError:
    return RuntimeError(
        "A layer did something else when it was run again for backward. It must depend only on "
        f"its inputs, its own attributes and the random generators. {_USE_PLAIN} "
        f"Received: {received}"
    )


def _fingerprint(result: Any) -> Tensor:
    """A few sums that tell two runs apart."""
    tensors = [leaf.detach() for leaf in internals.tree_leaves(result) if isinstance(leaf, Tensor)]
    sums = [tensor.sum().real.float().to(tensors[0].device) for tensor in tensors]
    return torch.stack(sums) if sums else torch.zeros(0)


def _snapshot_type(layers: Sequence[nn.Module]) -> type[Snapshot]:
    keras = sys.modules.get("keras")
    if keras is not None and any(
        isinstance(module, keras.Layer) for layer in layers for module in layer.modules()
    ):
        from slimskip.backends.torch.replay.keras_state import KerasSnapshot

        return KerasSnapshot
    return Snapshot
