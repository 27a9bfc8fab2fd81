"""Checking, as backward begins, that the caller has let go of a step's large results."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from slimskip.backends.structures import flatten
from slimskip.backends.torch import internals
from slimskip.backends.torch.replay.storages import storage_of
from slimskip.backends.torch.rows.tensor import Deferred


def require_dropped(result: Any, nbytes: int, refusal: Callable[[], Exception]) -> None:
    """Backward raises unless at least `nbytes` of the memory of `result` have been freed."""
    tracked = [x for x in flatten(result) if isinstance(x, Tensor) and x.requires_grad]
    losses = [x.grad_fn for x in tracked if x.numel() == 1 and x.grad_fn is not None]
    data = (x.memory.data if isinstance(x, Deferred) else x for x in tracked)
    storages = (storage_of(x) for x in data if x is not None)
    sizes = {weakref.ref(x): x.nbytes() for x in storages if x is not None}
    if not losses or sum(sizes.values()) < nbytes:  # the model has put them somewhere else
        raise refusal()

    @internals.hide_from_compiler
    def check(gradients: object) -> None:
        if sum(size for storage, size in sizes.items() if storage() is None) < nbytes:
            raise refusal()

    for node in losses:
        node.register_prehook(check)
