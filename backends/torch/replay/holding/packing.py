"""Handing what a recording keeps to the user's saved-tensor hooks, such as `save_on_cpu`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from slimskip.backends.torch import internals
from slimskip.backends.torch.replay.holding.aliases import alias_in_op, emptied
from slimskip.backends.torch.replay.holding.layouts import (
    Layout,
    covers_storage,
    laid_out,
    layout_of,
    view_of,
    viewed,
    with_narrow_gaps,
)

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]


def are_of_checkpoint(hooks: Hooks | None) -> bool:
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def are_exact(hooks: Hooks | None) -> bool:
    """Whether they are known to give back every bit, as torch's own do."""
    return hooks is None or getattr(hooks[0], "__module__", "").startswith("torch.")


class PackedView:
    """One view of a storage. Unpack it only once, since many hooks forget it then."""

    __slots__ = ("_handle", "_layout", "_unpack")

    def __init__(self, tensor: Tensor, hooks: Hooks) -> None:
        self._layout, self._unpack = layout_of(tensor), hooks[1]
        self._handle = hooks[0](tensor)

    def unpack(self) -> Tensor:
        """Hooks may give back any layout, and the layout decides how CUDA's dropout draws."""
        tensor = self._unpack(self._handle).detach()
        if (found := layout_of(tensor)) == self._layout:
            return tensor
        wanted = with_narrow_gaps(self._layout)
        return tensor if found == wanted else laid_out(tensor, wanted)


class PackedStorage:
    """A tensor with all of its storage. `witness` shares its version counter."""

    __slots__ = ("_layout", "_whole", "witness")

    def __init__(self, tensor: Tensor, hooks: Hooks) -> None:
        self._layout, self.witness = layout_of(tensor), emptied(alias_in_op(tensor))
        storage, whole = tensor.untyped_storage(), alias_in_op(tensor)
        flat: Layout = (storage.nbytes() // tensor.itemsize,), (1,), 0, tensor.dtype
        if not internals.is_fake(tensor):
            # A hook may show it to NumPy, and the recording would take that for the model's doing.
            storage = storage[:] if tensor.is_cpu else storage
            with internals.without_dispatch():
                whole.data = view_of(storage, self._layout if covers_storage(whole) else flat)
        self._whole = PackedView(whole, hooks)

    def unpack(self) -> Tensor:
        whole = self._whole.unpack()
        return viewed(whole, layout_of(whole), self._layout)
