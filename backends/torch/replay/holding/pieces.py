"""A forward pass that takes a gradient midway is planned in pieces, which share its budget.

If that gradient retains the graph, the piece before it is needed again by the last backward pass.
So it keeps to a share of the budget, and later pieces count what it still holds.
"""

import weakref
from typing import Any

from torch import Tensor

from slimskip.backends.algorithms.planning.fit import peak_of
from slimskip.backends.algorithms.planning.landmarks import is_weight
from slimskip.backends.algorithms.planning.planner import Known
from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.torch import internals
from slimskip.backends.torch.replay.planned_recording import PlannedRecording
from slimskip.backends.torch.replay.values import Value


class Pieces:
    """Those of one forward pass that have been planned."""

    def __init__(self) -> None:
        self.count = 0
        # Of the retained ones:
        self._peak = 0
        self._own: list[weakref.ref[Any]] = []  # the storages that they made
        self._values: list[weakref.ref[Value]] = []
        self._given: set[int] = set()  # the ids of the storages that the first one found

    def plan(self, recording: PlannedRecording, is_retained: bool) -> tuple[Known, bool]:
        """As `recording.plan`, with the peak of the whole step."""
        self.count += 1
        planner = recording.forecast.planner
        goal = planner.goal
        if goal.max_bytes is None or not (is_retained or self._peak):
            return recording.plan()
        gradients = self._note_storages(recording)
        try:
            planner.goal = _leaving_room(goal) if is_retained else goal
            known, is_new = recording.plan()
        finally:
            planner.goal = goal
        # The earlier pieces' backward comes last, beside the gradients that this one sends them.
        peak = max(known.plan.peak, self._peak + peak_of(gradients))
        self._peak = peak if is_retained else self._peak
        return known._replace(plan=known.plan._replace(peak=peak)), is_new

    def _note_storages(self, recording: PlannedRecording) -> int:
        """Returns the bytes of the gradients that no earlier piece has counted."""
        recording.forget_dead()
        made = {value for op in recording.ops for value in op.makes}
        tracked = {value for op in recording.ops for value in op.gradients}
        inputs = [x for x in recording.entries.values() if x.index not in made]
        gradients = 0
        if self._peak:
            # What it reads beyond the first piece's inputs was kept or replayed for it.
            new = [x for x in inputs if x.storage.key not in self._given]
            kinds, held = recording.forecast.kinds, self._held()
            held |= {x.storage.key: x.size for x in new if not is_weight(kinds[x.index])}
            recording.note_copy(sum(held.values()))
            gradients = sum(x.size for x in new if x.index in tracked)
        else:
            self._given = {x.storage.key for x in inputs}
        self._own += [x.storage for x in recording.entries.values() if x.index in made]
        self._values += recording.values
        return gradients

    def _held(self) -> dict[int, int]:
        """The bytes of each storage that the earlier pieces made or replayed, and that is alive."""
        tensors = (value.tensor for each in self._values if (value := each()))
        with internals.without_functions():
            storages = [x.untyped_storage() for x in tensors if isinstance(x, Tensor)]
        storages += (x for each in self._own if (x := each()) is not None)
        return {id(each): each.nbytes() for each in storages}


def _leaving_room(goal: Goal) -> Goal:
    return goal._replace(share_bytes=max(1, (goal.share_bytes or goal.max_bytes or 0) // 2))
