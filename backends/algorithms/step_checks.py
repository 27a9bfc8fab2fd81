"""Tracking which steps of a buffer are written, and the errors for its misuse."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

OUT_OF_RANGE = "A StepBuffer's step must be from 0 to `steps` - 1."
WRITTEN_TWICE = "Each step of a StepBuffer can be written once; use a new buffer for a new pass."
OTHER_SHAPE = "Every write to a StepBuffer must have the shape of the first."
GAP = "`stack()` needs every step from 0 to the last one written."
EMPTY = (
    "`stack()` needs at least one step; keep the result of `buffer = buffer.write(t, x)`. "
    "Received: an empty StepBuffer"
)


def as_integer(name: str, value: Any) -> int:
    if not isinstance(value, bool) and "bool" not in str(getattr(value, "dtype", "")):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"`{name}` must be an integer. Received: {name}={value!r}")


def check_new_step(step: int, steps: int, written: Collection[int]) -> None:
    if not 0 <= step < steps:
        raise IndexError(f"{OUT_OF_RANGE} Received: step={step}, steps={steps}")
    if step in written:
        raise ValueError(f"{WRITTEN_TWICE} Received: step={step} again")


def check_like_first(what: str, first: object, received: object) -> None:
    if first != received:
        raise ValueError(
            f"Every write to a StepBuffer must have the {what} of the first, {first}. "
            f"Received: {what} {received}"
        )


def stacked_axis(axis: int, shape: Sequence[object]) -> int:
    """`axis` counted from the front of the stacked result."""
    rank = len(shape) + 1
    if not -rank <= axis < rank:
        raise ValueError(
            f"To stack values of shape {tuple(shape)}, `axis` must be from {-rank} to {rank - 1}. "
            f"Received: axis={axis}"
        )
    return axis % rank


def gapless_length(written: Collection[int]) -> int:
    if not written:
        raise ValueError(EMPTY)
    last = max(written)
    if last >= len(written):
        missing = next(step for step in range(last) if step not in written)
        raise ValueError(f"{GAP} Received: step {last} but not step {missing}")
    return len(written)


class StepList:
    """Tracks the written steps of a buffer whose indices are Python integers."""

    def __init__(self, steps: int, axis: int, mode: str) -> None:
        self._steps, self._axis, self._mode = steps, axis, mode
        self._slots: dict[int, Any] = {}

    def _check_write(self, step: Any, value: Any, *also_alike: str) -> int:
        index = as_integer("step", step)
        check_new_step(index, self._steps, self._slots)
        stacked_axis(self._axis, value.shape)
        first = next(iter(self._slots.values()), value)
        check_like_first("shape", tuple(first.shape), tuple(value.shape))
        for name in ("dtype", *also_alike):
            check_like_first(name, getattr(first, name), getattr(value, name))
        return index

    def _in_order(self) -> list[Any]:
        return [self._slots[step] for step in range(gapless_length(self._slots))]
