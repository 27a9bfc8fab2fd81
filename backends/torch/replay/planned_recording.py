"""A recording that also describes its step to the planner, and keeps what a known plan keeps."""

import bisect
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from slimskip.backends import allocator
from slimskip.backends.algorithms.planning.forecast import Forecast
from slimskip.backends.algorithms.planning.graph import Graph, Op, View
from slimskip.backends.algorithms.planning.landmarks import is_made
from slimskip.backends.algorithms.planning.planner import Known, Planner
from slimskip.backends.algorithms.planning.summary import InnerPlan, unreplayable_bytes
from slimskip.backends.torch import internals
from slimskip.backends.torch.ops import costs
from slimskip.backends.torch.ops.traits import Traits
from slimskip.backends.torch.overrun import Overrun
from slimskip.backends.torch.replay.draws import UNREADABLE, Draw, KeptDraw
from slimskip.backends.torch.replay.holding.aliases import alias_in_op
from slimskip.backends.torch.replay.holding.packing import Hooks, PackedStorage
from slimskip.backends.torch.replay.prices import price_of, with_copies_of_a_view
from slimskip.backends.torch.replay.recording import Given, Recording
from slimskip.backends.torch.replay.slots import Slot
from slimskip.backends.torch.replay.storages import Entry, is_weight
from slimskip.backends.torch.replay.tracking import in_custom_function
from slimskip.backends.torch.replay.values import RecordedOp, Value, results_of

_LARGE_WEIGHT = 1 << 20  # bytes


def _has_data(argument: Any) -> bool:
    return isinstance(argument, Tensor) and not (argument.is_meta or internals.is_fake(argument))


class PlannedRecording(Recording):
    """Autograd numbers its nodes, and runs them from the last to the first. `ticks` has that number
    for each op, which ties a saved tensor to the op whose backward will read it.
    """

    def __init__(self, planner: Planner, hooks: Hooks | None) -> None:
        super().__init__(hooks)
        self.forecast, goal = Forecast[Value](planner, is_guarded=True), planner.goal
        self.ops: list[Op] = []
        self.ticks: list[int] = []
        self.dropped: dict[int, int] = {}
        self.obstacles: dict[int, str] = {}
        self.slots: list[tuple[int, weakref.ref[Slot]]] = []
        self.values: list[weakref.ref[Value]] = []
        self.inner_plans: list[InnerPlan] = []
        self.graph: Graph | None = None  # once its plan has needed it
        self._saves: list[tuple[int, int]] = []  # once it has ended
        self._outside: set[int] = set()
        self._stepped: set[int] = set()
        self._copied: set[int] = set()  # inputs that may hold a shared gradient until the end
        self._kept_draws = 0  # bytes
        self._lasting: list[int] = []  # values that the graph holds until it is freed
        self._function_needs = 0, 0  # the most scratch and allowance of the present function's ops
        self._goal, self._overrun = goal, Overrun(goal)
        self._has_budget = self._needs_workspaces = goal.max_bytes is not None
        self.headroom = allocator.Headroom((goal.share_bytes or goal.max_bytes or 0) // 2)
        self._alive = Counter[torch.device]()  # under a budget: bytes of the step's own storages

    def _number(self, entry: Entry, kind: Hashable, size: int) -> int:
        entry.index = index = self.forecast.number(kind, size)
        if entry.value is not None:
            entry.value.index = index
            self.values.append(weakref.ref(entry.value))
        elif entry.obstacle:
            self.obstacles[index] = entry.obstacle
        return index

    def _add(self, op: Op) -> None:
        if self._dead:
            self.forget_dead()
        self.ops.append(op)
        self.ticks.append(internals.next_node_number.call())

    def forget(self, entry: Entry) -> None:
        super().forget(entry)
        self.dropped.setdefault(entry.index, len(self.ops))
        if self._has_budget and entry.index not in self._outside:
            self._alive[entry.device] -= entry.size

    def note_input(self, entry: Entry, tensor: Tensor) -> None:
        kind = entry.key if is_weight(tensor) else None
        self._outside.add(self._number(entry, kind, entry.size))
        # Such a hook nearly always frees the gradient, but a budget cannot count on that.
        if kind and not self._has_budget and internals.has_gradient_hook(tensor):
            self._stepped.add(entry.index)
        if self._has_budget and not kind:
            self._note_argument(entry, tensor)

    def _note_argument(self, entry: Entry, tensor: Tensor) -> None:
        """Its gradient is copied at the end, if that is shared or comes in another layout."""
        with internals.without_functions():
            if not tensor.requires_grad:
                return
        self._copied.add(entry.index)
        self._add_copy_of_gradient(entry)
        self._leave_saves_to_a_later_op()

    def _leave_saves_to_a_later_op(self) -> None:
        self.ticks[-1] = self.ticks[-2] if len(self.ticks) > 1 else -1

    def note_pin(self, entry: Entry) -> None:
        old = entry.index
        new, passed = self._number(entry, "pin", entry.size), (old,)
        self._add(Op(passed, (new,), 0, False, (), passed, passed, old, device=entry.device))
        self._leave_saves_to_a_later_op()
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
        (scratch, allowance), self._function_needs = self._function_needs, (0, 0)
        op = Op((), (), 0, False, (), tracked, backward_scratch=scratch, device=device)
        # Its backward gets a copy of a saved tensor that the plan goes on holding.
        copies = sum(entry.size for entry in given if entry.value is not None)
        self._add(op._replace(allowance=allowance + copies))

    def note_inner_plan(self, plan: InnerPlan) -> None:
        self.inner_plans.append(plan)

    def note_slice(self, tensor: Tensor) -> None:
        """Its backward copies the slice's gradient, which may be a shared one, into zeros."""
        if not (self._has_budget and torch.is_grad_enabled() and tensor.requires_grad):
            return
        if (entry := self.entry_of(tensor)) and entry.usual:
            # A plan sizes a gradient by its storage, but that of an expanded view is larger.
            self._add_copy_of_gradient(entry, 2 * tensor.nbytes * (tensor.nbytes > entry.size))

    def _add_copy_of_gradient(self, entry: Entry, scratch: int = 0) -> None:
        op = Op((), (), 0, False, (), (entry.index,), device=entry.device)
        self._add(op._replace(backward_scratch=scratch))

    def note_emptied(self, entry: Entry) -> None:
        self._alive[entry.device] -= entry.size * (entry.index not in self._outside)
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
        forecast, reads = self.forecast, tuple([each[3].index for each in given])
        if traits.draws and call is not None and isinstance(call.run, Draw | KeptDraw):
            forecast.add_extra(call.run.held_bytes)
            self._kept_draws += call.run.held_bytes * isinstance(call.run, KeptDraw)
        device = made[0].device if made else given[0][3].device if given else None
        is_tracked = torch.is_grad_enabled()
        is_inner = not is_tracked and self.in_visible_function()
        is_tracked = is_tracked or (in_custom_function() and not is_inner)
        tracked = [is_tracked and each[2].requires_grad and each[3].usual for each in given]
        cost, sharing = price_of(self._goal, traits, args, given, tracked, made, result, call)
        if self._has_budget and traits.writes and any(tracked):
            cost = with_copies_of_a_view(cost, args[0])
        shares = list(filter(self._may_share, compress(reads, sharing))) if sharing else ()
        overwrites, makes = None, []
        for entry in made:
            if entry.index >= 0:
                overwrites = entry.index
            elif self._has_budget:
                self._alive[entry.device] += entry.size
            makes.append(self._number(entry, traits.name, entry.size))
        flow = (), tuple(compress(reads, tracked)), tuple(shares), overwrites, *cost[1:]
        self._add(Op(reads, tuple(makes), cost[0], bool(call), *flow, device, is_inner))
        views = self._has_budget and tuple(self._earlier_views(compress(given, tracked), shares))
        if views:
            self.ops[-1] = self.ops[-1]._replace(views=views)
        if is_inner:  # what the function saves belongs to the op that `note_function` adds
            self._leave_saves_to_a_later_op()
            made_bytes, (scratch, allowance) = sum(x.size for x in made), self._function_needs
            self._function_needs = (
                max(scratch, cost.scratch + made_bytes),
                max(allowance, cost.allowance + 2 * made_bytes),
            )
        if overwrites is not None:
            self.dropped[overwrites] = len(self.ops)
            self._pass_over_copy(overwrites)
        for entry in made:
            if (value := entry.value) and forecast.keeps(value):
                tensor, hooks = results_of(result)[value.position], self.hooks
                value.tensor = PackedStorage(tensor, hooks) if hooks else alias_in_op(tensor)
                value.version = entry.writes
        if self._needs_workspaces and device is not None and device.type == "cuda":
            self._needs_workspaces = False
            forecast.add_extra(costs.CUBLAS_WORKSPACES)

    def _may_share(self, value: int) -> bool:
        return value not in self._outside or value in self._copied

    def _pass_over_copy(self, overwritten: int) -> None:
        """Autograd may clone a value for the op that overwrites it. The saves are that op's."""
        ops, ticks = self.ops, self.ticks
        follows = len(ops) > 2 and ticks[-2] == ticks[-1] and ops[-2].reads == (overwritten,)
        if follows and [self.forecast.kinds[each] for each in ops[-2].makes] == ["clone"]:
            ticks[-2] = ticks[-3]

    def _earlier_views(self, given: Iterable[Given], shares: Sequence[int]) -> Iterator[View]:
        """Of the latest op. A slice's own gradient is within what a plan counts for the whole."""
        for *_, tensor, entry in given:
            with internals.without_functions():
                is_small = tensor.nbytes < entry.size and entry.index not in shares
                if (base := internals.base(tensor)) is None or is_small:
                    continue
                node, end = tensor.grad_fn, base.grad_fn
            while node is not None and node is not end and node.next_functions:
                number = internals.node_number(node)()
                if (at := bisect.bisect_right(self.ticks, number)) < len(self.ops) - 1:
                    yield View(entry.index, at, number)
                    break
                node = node.next_functions[0][0]

    def offer_saved(self, slot: Slot) -> None:
        """Autograd saves a value, which is still in the slot's witness."""
        value = slot.entry.value
        if value is None or value.tensor is not None or self.hooks:
            return
        if value.layout[3] is slot.layout[3] and self.forecast.keeps_if_saved(value):
            with internals.without_dispatch_modes(), internals.without_functions():
                value.tensor = slot.witness.as_strided(*value.layout[:3])
            value.version = slot.entry.writes

    def record(self, traits: Traits, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._has_budget:
            self.forecast.make_room(self._fullest_device)
            if self._fullest_device() > self._overrun.limit and args and _has_data(args[0]):
                made = compress(self.forecast.sizes, map(is_made, self.forecast.kinds))
                self._overrun.check(self._alive, max(made))
        return Recording.record(self, traits, args, kwargs)

    def _fullest_device(self) -> int:
        self.forget_dead()
        return max(self._alive.values(), default=0)

    def note_later_use(self, weights: Sequence[Tensor], scratch: int) -> None:
        """The caller will finish a part of the step, whose backward gives these a gradient."""
        entries = [entry for each in weights if (entry := self.entry_of(each))]
        reads, device = tuple(x.index for x in entries), entries[0].device if entries else None
        self._add(Op(reads, (), 0, False, (), reads, backward_scratch=scratch, device=device))

    def op_at(self, tick: int) -> int:
        return bisect.bisect_left(self.ticks, tick, 0, len(self.ticks) - 1)

    def plan(self) -> tuple[Known, bool]:
        """The plan for what has been recorded, and whether it is new."""
        if self.probation is not None:
            self.check_held(self.probation.watched())
        forecast, self._saves = self.forecast, self._saved_values()
        # A step that has held more than was planned is another step, although its ops are the same.
        lifetimes = tuple(self.dropped.items()) if forecast.is_strained else ()
        marks = *self._saves, lifetimes, len(self._stepped)
        if self.hooks is not None:  # which may or may not hold the memory that they are given
            structure = forecast.structure(self.ops, *marks)
            return forecast.plan_for(structure, self._graph_after_letting_go)
        self.forget_dead()
        for entry in list(self.entries.values()):
            self.note_copy(entry.copy_if_returned())
        alive = [entry for entry in self.entries.values() if entry.value is not None]
        returned = frozenset(entry.index for entry in alive if entry.is_held_by_user())
        fixed = frozenset(x.index for x in self.entries.values() if x.obstacle and not x.value)
        structure = forecast.structure(self.ops, *marks, returned, fixed)
        only_ours = {entry.index for entry in alive} - returned
        return forecast.plan_from_kept(structure, partial(self._graph, self.dropped, only_ours))

    def _saved_values(self) -> list[tuple[int, int]]:
        """Each op whose backward reads a value, with that value."""
        op_at, slots = self.op_at, self.slots if self.ops else ()
        saved = [(op_at(tick), slot.entry.index) for tick, each in slots if (slot := each())]
        return [(0, value) for value in self._lasting] + saved

    def _with_saves(self, saved: Sequence[tuple[int, int]]) -> list[Op]:
        ops, by_op = self.ops.copy(), dict[int, list[int]]()
        for at, value in saved:
            by_op.setdefault(at, []).append(value)
        for at, values in by_op.items():
            ops[at] = ops[at]._replace(saves=tuple(values))
        return ops

    def sketch(self) -> Graph:
        """The step so far, as if it dropped all that it holds and ended here."""
        ops = [*self._with_saves(self._saved_values()), Op((), (), 0)]
        sizes = self.forecast.sizes.copy()
        dropped = [self.dropped.get(value, len(ops)) for value in range(len(sizes))]
        return Graph(self._own(ops), sizes, dropped, self.forecast.extra, stepped=self._stepped)

    def _own(self, ops: Sequence[Op]) -> list[Op]:
        outside = self._outside
        return [
            op
            if outside.isdisjoint(op.makes)
            else op._replace(makes=tuple(x for x in op.makes if x not in outside))
            for op in ops
        ]

    def _graph_after_letting_go(self) -> Graph:
        held = {each.index for each in self.forecast.kept()}
        self.forget_dead()
        known = dict(self.dropped)
        self.forecast.follow(None)
        self.forget_dead()
        return self._graph(known, held & (self.dropped.keys() - known.keys()))

    def _graph(self, known: Mapping[int, int], only_ours: Set[int]) -> Graph:
        """What only the recording holds is taken to have been dropped after its last read."""
        ops, sizes = self._with_saves(self._saves), self.forecast.sizes
        last = {value: at for at, op in enumerate(ops) for value in (*op.makes, *op.reads)}
        read = {value for op in ops for value in (*op.reads, *op.saves)}
        dropped = [known.get(value) for value in range(len(sizes))]
        for value in only_ours | (self.obstacles.keys() & read) - known.keys():
            dropped[value] = last[value] + 1
        ops = self._with_sums(self._own(ops))
        self.graph = Graph(ops, sizes, dropped, self.forecast.extra, stepped=self._stepped)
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
        kept = unreplayable_bytes(self.ops, self.forecast.sizes, own, (x for _, x in self._saves))
        return kept + Counter({UNREADABLE: self._kept_draws})
