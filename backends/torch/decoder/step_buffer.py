"""A preallocated buffer that autograd sees as `torch.stack`.

A write copies into a slot: a tensor that shares the buffer's memory but is no view of it to
autograd, so its history is one copy and not the whole buffer's. `stack` then joins the slots'
histories and hands out the memory that they already fill.
"""

from typing import Any, Self

import torch
from torch import Tensor

from slimskip.backends.algorithms import step_checks
from slimskip.backends.torch import internals
from slimskip.backends.torch.guards import traced
from slimskip.backends.torch.internals import version_of


class _Join(internals.AutogradFunction):
    @staticmethod
    def forward(ctx: Any, store: Tensor, axis: int, *slots: Tensor) -> Tensor:
        ctx.axis = axis
        return store.narrow(axis, 0, len(slots)).detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *gradients[0].unbind(ctx.axis)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return torch.stack(tangents[2:], ctx.axis)


class StepBufferBase(step_checks.StepList):
    _store: Tensor | None = None
    _all_stored = True

    def write(self, step: Any, value: Tensor) -> Self:
        """Put `value` at `step`, and return the buffer."""
        if not isinstance(value, Tensor):
            raise TypeError(f"A StepBuffer holds tensors. Received: {type(value).__name__}")
        step = self._check_write(step, value, "device")
        axis = self._axis % (value.ndim + 1)
        if self._mode == "plain" or not self._all_stored or traced():
            self._all_stored = False
            self._slots[step] = value.clone()
            return self
        if self._store is None:
            shape = (*value.shape[:axis], self._steps, *value.shape[axis:])
            with torch.inference_mode(False):  # or no later write could have a gradient
                self._store = value.new_empty(shape)
        # `.data` has its own version counter. That hides no overlap, as no step is written twice.
        self._slots[step] = self._store.select(axis, step).data.copy_(value)
        return self

    def stack(self) -> Tensor:
        """The steps written so far, along `axis`. The result shares the buffer's memory."""
        slots = self._in_order()
        if self._store is None or not self._all_stored or traced():
            return torch.stack(slots, self._axis)
        if version_of(self._store):
            raise RuntimeError(
                "`stack()` shares the buffer's memory, so clone its result before changing it. "
                "Received: a StepBuffer whose earlier result was changed in place"
            )
        stacked: Tensor = _Join.apply(self._store, self._axis, *slots)
        return stacked

    def __getstate__(self) -> dict[str, Any]:
        # A pickle would not keep the slots inside the store's memory, so a copy works as a list.
        return self.__dict__ | {"_store": None, "_all_stored": not self._slots}
