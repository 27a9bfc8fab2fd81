"""Proving that a head may be called on a few rows at a time.

The head is followed op by op on tensors without data, as `tiled` follows a network. It takes chunks
if each row of its result reads that row of the features alone, if it runs the same ops on a chunk
as on all rows, and if a call changes nothing, since every chunk would make that change again.

Heads often flatten their rows, and a trace can follow only the first axis through that. So each
axis of the rows has a trace of its own, in which the axes before it have a length of 1.
"""

import enum
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from slimskip.backends.algorithms.loss import scoring
from slimskip.backends.algorithms.loss.python_state import PythonState
from slimskip.backends.algorithms.slabs.geometry import AxisLine, repeated, window
from slimskip.backends.algorithms.tracing.trace import RANDOM, ImageTrace, TraceStep, unknown

Shape = tuple[int, ...]

_REMEMBERED = 1024  # verdicts for one head, which may get a new shape with every batch
# Axes whose length a graph leaves open are followed at a great one, which costs nothing.
_OPEN_LENGTH, _MOST_ROWS = 10_007, 2**30
_LIBRARIES = ("torch", "tensorflow", "keras", "bitsandbytes", "torchao")
# These refusals leave open whether the op mixes rows.
_UNDECIDED = (str(unknown("")), RANDOM.partition(";")[0])


class Obstacle(enum.Enum):
    MIXES = "mixes rows or reads their positions"
    BATCH_NORM = "has a batch norm that is training"
    COUNTS = "depends on the number of rows"
    WRITES = "changes its state or adds a loss in each call"
    SHARES_DRAWS = "draws random numbers that several rows share"
    OWN_GRADIENT = "has a hand-written gradient or a backward hook, which may mix rows"
    DISTRIBUTED = "is wrapped on its own for FSDP or DDP"
    UNKNOWN = "has code that cannot be shown to treat each row on its own"


class Followed(NamedTuple):
    """`obstacle` is one that the trace does not show.

    `reads_values`: Python asked for a tensor's value, so the next call may run other ops.
    """

    trace: ImageTrace
    obstacle: Obstacle | None = None
    reads_values: bool = False


# (a call of the head, the shape of its features, the axis to follow)
Follow = Callable[[Callable[[Any], Any], Shape, int], Followed]


class _Unrepeatable(Exception):
    """Two traces on one shape differ, although all known state was put back between them."""


_verdicts: weakref.WeakKeyDictionary[Any, dict[Hashable, Obstacle | None]]
_verdicts = weakref.WeakKeyDictionary()


class RowCheck:
    """`settings` is all that the result of `call` depends on besides `state`."""

    def __init__(
        self, call: Callable[[Any], Any], follow: Follow, state: PythonState, settings: Hashable
    ) -> None:
        self._call, self._follow, self._state, self._settings = call, follow, state, settings
        self._reads_values = False

    def obstacle(self, head: Any, name: str, shape: Sequence[int | None]) -> Obstacle | None:
        """For features of this shape. The verdict is kept until the head or its settings change."""
        key = self._settings, self._state.settings(), tuple(shape)
        known = _verdicts.setdefault(head, {})
        if key in known:
            return known[key]
        try:
            obstacle = self._examine(_definite(shape))
        except _Unrepeatable:
            raise ValueError(
                "A head is tried on tensors without data, and what that changes must be undone. "
                f'Pass mode="plain". Received: the head {name}, whose ops change from call to '
                "call, through state that is out of reach"
            ) from None
        if len(known) >= _REMEMBERED:
            known.clear()
        if not self._reads_values:
            known[key] = obstacle
        return obstacle

    def _examine(self, shape: Shape) -> Obstacle | None:
        if self._state.names_an_iterator:  # no trial could give back what it takes from that
            return Obstacle.WRITES
        cases = [((*[1] * axis, *shape[axis:]), axis) for axis in range(len(shape) - 1)]
        runs: list[Followed] = []
        for case in (*cases, (scoring.chunk_shape(shape), 0)):
            if (run := self._run(*case)) is None:
                return Obstacle.COUNTS if runs else Obstacle.UNKNOWN
            runs.append(run)
            if obstacle := _mixing(run.trace) or _counting(runs[0].trace, run.trace):
                return self._if_repeatable(runs[0], obstacle)
        return next((run.obstacle for run in runs if run.obstacle), None)

    def _if_repeatable(self, first: Followed, obstacle: Obstacle) -> Obstacle:
        again = self._run(first.trace.image.shape, 0)
        if again is None or _counting(first.trace, again.trace):
            raise _Unrepeatable
        return obstacle

    def _run(self, shape: Shape, axis: int) -> Followed | None:
        """None if the head does not run without data, or not on this shape."""
        has_changed = False

        def call(features: Any) -> Any:
            nonlocal has_changed
            outputs = self._call(features)
            has_changed = self._state.has_changed()
            return outputs

        try:
            with self._state.restored():
                run = self._follow(call, shape, axis)
        except Exception:
            return None
        self._reads_values |= run.reads_values
        return run._replace(obstacle=Obstacle.WRITES) if has_changed else run


def is_trusted(module: str) -> bool:
    """Whether a gradient from there keeps rows apart. No backward pass is followed to show that."""
    return module.partition(".")[0] in _LIBRARIES


def spans_rows(drawn: Sequence[int], features: Shape) -> bool:
    """Whether random numbers of the shape `drawn` differ from row to row of the features."""
    rows = math.prod(features[:-1])
    return any(math.prod(drawn[:count]) == rows for count in range(1, len(drawn) + 1))


def _definite(shape: Sequence[int | None]) -> Shape:
    known = math.prod(filter(None, shape[:-1]))
    length = min(_OPEN_LENGTH, int((_MOST_ROWS / known) ** (1 / (list(shape).count(None) or 1))))
    return tuple(length if size is None else size for size in shape)


def _mixing(trace: ImageTrace) -> Obstacle | None:
    if len(trace.outputs) != 1:
        return Obstacle.UNKNOWN
    features, (result,) = trace.image, trace.outputs
    if result.refusal:
        is_undecided = any(reason in result.refusal for reason in _UNDECIDED)
        return Obstacle.UNKNOWN if is_undecided else Obstacle.MIXES
    if not result.derived or result.shape[:-1] != features.shape[:-1]:
        return Obstacle.UNKNOWN
    is_in_place = result.lines.keys() == features.lines.keys() and not trace.uncut
    is_apart = all(_keeps_rows_apart(line, features.shape[line.axis]) for line in trace.lines)
    return None if is_in_place and is_apart else Obstacle.MIXES


def _keeps_rows_apart(line: AxisLine, rows: int) -> bool:
    """Whether the axis has only absorbed the axes after it, or been split from them again."""
    is_whole = line.scale.denominator == 1 and line.length == rows * line.scale
    return is_whole and all(
        reads in (repeated(reads.divisor), window(reads.step, reads.step))
        for _, reads in line.sources
    )


def _counting(first: ImageTrace, second: ImageTrace) -> Obstacle | None:
    """Whether they differ in more than their number of rows."""

    def per_row(step: TraceStep, other: ImageTrace) -> object:
        sizes = [math.prod(x.shape) for x in step.outputs if x.derived and not x.refusal]
        return step.signature, [size * math.prod(other.image.shape) for size in sizes]

    is_same = [per_row(x, second) for x in first.steps] == [per_row(x, first) for x in second.steps]
    return None if is_same else Obstacle.COUNTS
