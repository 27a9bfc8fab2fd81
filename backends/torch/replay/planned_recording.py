"""A recording that also describes its step to the planner, and keeps what a known plan keeps."""

import bisect
import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from slimskip.backends.algorithms.planning.forecast import Forecast
from slimskip.backends.algorithms.planning.graph import Graph, Op
from slimskip.backends.algorithms.planning.planner import Known, Planner
from slimskip.backends.algorithms.planning.summary import InnerPlan, unreplayable_bytes
from slimskip.backends.torch import internals
from slimskip.backends.torch.ops import costs
from slimskip.backends.torch.ops.traits import Traits
from slimskip.backends.torch.replay.draws import UNREADABLE, Draw, KeptDraw
from slimskip.backends.torch.replay.holding.aliases import alias_in_op
from slimskip.backends.torch.replay.holding.packing import Hooks, PackedStorage
from slimskip.backends.torch.replay.recording import Given, Recording, in_custom_function
from slimskip.backends.torch.replay.slots import Slot
from slimskip.backends.torch.replay.storages import Entry, storage_of
from slimskip.backends.torch.replay.values import RecordedOp, Value, results_of

_LARGE_WEIGHT = 1 << 20  # bytes


class PlannedRecording(Recording):
    """Autograd numbers its nodes, and runs them from the last to the first. `ticks` has that number
    for each op, which ties a saved tensor to the op whose backward will read it.
    """

    def __init__(self, planner: Planner, hooks: Hooks | None) -> None:
        super().__init__(hooks)
        self.forecast = Forecast[Value](planner)
        self.ops: list[Op] = []
        self.ticks: list[int] = []
        self.dropped: dict[int, int] = {}
        self.obstacles: dict[int, str] = {}
        self.slots: list[tuple[int, weakref.ref[Slot]]] = []
        self.values: list[weakref.ref[Value]] = []
        self.inner_plans: list[InnerPlan] = []  # of compiled graphs
        self.graph: Graph | None = None  # once it has been given a new plan
        self._outside: set[int] = set()
        self._kept_draws = 0  # bytes
        self._lasting: list[int] = []  # values that the graph holds until it is freed
        self._function_bytes = 0  # the most that an op of the present custom function has taken
        self._needs_workspaces = planner.goal.max_bytes is not None

    def _number(self, entry: Entry, kind: Hashable, size: int) -> int:
        entry.index = index = self.forecast.number(kind, size)
        if entry.value is not None:
            entry.value.index = index
            self.values.append(weakref.ref(entry.value))
        elif entry.obstacle:
            self.obstacles[index] = entry.obstacle
        return index

    def _add(self, op: Op) -> None:
        self.forget_dead()
        self.ops.append(op)
        self.ticks.append(internals.next_node_number())

    def forget(self, entry: Entry) -> None:
        super().forget(entry)
        self.dropped.setdefault(entry.index, len(self.ops))

    def note_input(self, entry: Entry) -> None:
        self._outside.add(self._number(entry, None, entry.size))

    def note_pin(self, entry: Entry) -> None:
        old = entry.index
        new, passed = self._number(entry, "pin", entry.size), (old,)
        self._add(Op(passed, (new,), 0, False, (), passed, passed, old, device=entry.device))
        self.ticks[-1] = self.ticks[-2]  # it saves nothing itself
        self.dropped[old] = len(self.ops)

    def note_fresh(self, entry: Entry) -> None:
        self.dropped[entry.index] = len(self.ops)
        self._add(Op((), (self._number(entry, "blank", entry.size),), 0, device=entry.device))

    def note_reason(self, entry: Entry, reason: str) -> None:
        self.obstacles[entry.index] = reason

    def note_lasting(self, entry: Entry) -> None:
        self._lasting.append(entry.index)

    def note_function(self, given: dict[Entry, Tensor]) -> None:
        """Its backward is one node, of which nothing is known. So forward's needs stand in."""
        with internals.without_functions():
            tracked = tuple(entry.index for entry, x in given.items() if x.requires_grad)
        device = next((entry.device for entry in given), None)
        scratch, self._function_bytes = self._function_bytes, 0
        self._add(Op((), (), 0, False, (), tracked, backward_scratch=scratch, device=device))

    def note_inner_plan(self, plan: InnerPlan) -> None:
        self.inner_plans.append(plan)

    def note_emptied(self, entry: Entry) -> None:
        self._outside.add(entry.index)

    def note_copy(self, size: int) -> None:
        if size:
            self.forecast.add_extra(size)

    def note_op(
        self,
        traits: Traits,
        args: Sequence[Any],
        given: Sequence[Given],
        made: Sequence[Entry],
        result: Any,
        call: RecordedOp | None,
    ) -> None:
        results = [x for x in results_of(result) if isinstance(x, Tensor) and _is_dense(x)]
        reads = tuple(entry.index for *_, entry in given)
        if call is not None and isinstance(call.run, Draw | KeptDraw):
            self.forecast.add_extra(call.run.held_bytes)
            self._kept_draws += call.run.held_bytes * isinstance(call.run, KeptDraw)
        device = made[0].device if made else given[0][3].device if given else None
        if self._needs_workspaces and device is not None and device.type == "cuda":
            self._needs_workspaces = False
            self.forecast.add_extra(costs.CUBLAS_WORKSPACES)
        overwrites = next((entry.index for entry in made if entry.index >= 0), None)
        is_inner = not torch.is_grad_enabled() and self.in_visible_function()
        seen = given if torch.is_grad_enabled() or (in_custom_function() and not is_inner) else ()
        tracked = [(x, entry.index) for *_, x, entry in seen if x.requires_grad and entry.usual]
        shares = tuple(
            index
            for tensor, index in tracked
            if results and index not in self._outside
            if costs.shares_gradient(traits, tensor, results[0])
        )
        read = [each[2] for each in given if each[3].usual]
        own: costs.OpCost | None = getattr(traits.run, "cost", None)
        cost = own or costs.cost_of(traits, args, read, results)
        makes = tuple(self._number(entry, traits.name, entry.size) for entry in made)
        gradients = tuple(index for _, index in tracked)
        flow = (), gradients, shares, overwrites
        self._add(Op(reads, makes, cost.time, bool(call), *flow, *cost[1:], device, is_inner))
        if is_inner:  # what the function saves belongs to the op that `note_function` adds
            self.ticks[-1] = self.ticks[-2] if len(self.ticks) > 1 else -1
            taken = cost.scratch + 2 * sum(entry.size for entry in made)
            self._function_bytes = max(self._function_bytes, taken)
        if overwrites is not None:
            self.dropped[overwrites] = len(self.ops)
        for entry in made:
            if (value := entry.value) and self.forecast.keeps(value):
                tensor, hooks = results_of(result)[value.position], self.hooks
                value.tensor = PackedStorage(tensor, hooks) if hooks else alias_in_op(tensor)
                value.version = entry.writes

    def note_later_use(self, weights: Sequence[Tensor], scratch: int) -> None:
        """The caller will finish a part of the step, whose backward gives these a gradient."""
        entries = [entry for each in weights if (entry := self.entry_of(each))]
        reads, device = tuple(x.index for x in entries), entries[0].device if entries else None
        self._add(Op(reads, (), 0, False, (), reads, backward_scratch=scratch, device=device))

    def op_at(self, tick: int) -> int:
        return min(bisect.bisect_left(self.ticks, tick), len(self.ops) - 1)

    def plan(self) -> tuple[Known, bool]:
        """The plan for what has been recorded, and whether it is new."""
        for entry in list(self.entries.values()) if self.hooks is None else ():
            self.note_copy(entry.copy_if_returned())
        self.ops = self._with_saves()
        return self.forecast.plan_for(self.ops, self._graph)

    def _with_saves(self) -> list[Op]:
        ops = self.ops.copy()
        if self._lasting:
            ops[0] = ops[0]._replace(saves=tuple(self._lasting))
        for tick, reference in self.slots if ops else ():
            if slot := reference():
                at = self.op_at(tick)
                ops[at] = ops[at]._replace(saves=(*ops[at].saves, slot.entry.index))
        return ops

    def sketch(self) -> Graph:
        """The step so far, as if it dropped all that it holds and ended here."""
        ops, sizes = [*self._with_saves(), Op((), (), 0)], self.forecast.sizes.copy()
        dropped = [self.dropped.get(value, len(ops)) for value in range(len(sizes))]
        return Graph(self._own(ops), sizes, dropped, self.forecast.extra)

    def _own(self, ops: Sequence[Op]) -> list[Op]:
        return [
            op._replace(makes=tuple(x for x in op.makes if x not in self._outside)) for op in ops
        ]

    def _graph(self) -> Graph:
        """Whatever the recording held itself is taken to have been dropped after its last read."""
        held = {each.index for each in self.forecast.kept()}
        self.forget_dead()
        known = dict(self.dropped)
        self.forecast.follow(None)
        self.forget_dead()
        freed = self.dropped.keys() - known.keys()
        last = {value: at for at, op in enumerate(self.ops) for value in (*op.makes, *op.reads)}
        read = {value for op in self.ops for value in (*op.reads, *op.saves)}
        dropped = [known.get(value) for value in range(len(self.forecast.sizes))]
        for value in (held & freed) | (self.obstacles.keys() & read) - known.keys():
            dropped[value] = last[value] + 1
        self.graph = Graph(
            self._with_sums(self._own(self.ops)), self.forecast.sizes, dropped, self.forecast.extra
        )
        return self.graph

    def _with_sums(self, ops: list[Op]) -> list[Op]:
        """A product's gradient for a tied weight is a view, so autograd adds to it out of place."""
        later, sizes = set[int](), self.forecast.sizes
        for at, op in reversed(list(enumerate(ops))):
            weights = {x for x in op.gradients if x in self._outside and sizes[x] >= _LARGE_WEIGHT}
            if tied := [sizes[each] for each in weights & later]:
                ops[at] = op._replace(backward_scratch=max(op.backward_scratch, *tied))
            later |= weights
        return ops

    def unreplayable_bytes(self) -> Counter[str]:
        own = {value: why for value, why in self.obstacles.items() if value not in self._outside}
        kept = unreplayable_bytes(self.ops, self.forecast.sizes, own)
        return kept + Counter({UNREADABLE: self._kept_draws})


def _is_dense(tensor: Tensor) -> bool:
    return storage_of(tensor) is not None and not tensor.is_nested
