"""Running any code under a plan, which says what forward keeps and what backward holds.

The plan only steers memory. Backward makes whatever it finds missing, so a step that has no plan
yet, or that runs in another order, gets the same numbers.
"""

import weakref
from collections.abc import Callable
from functools import partial

from torch import Tensor

from slimskip.backends import allocator
from slimskip.backends.algorithms.planning import fit
from slimskip.backends.algorithms.planning.leases import Leases
from slimskip.backends.algorithms.planning.planner import Known, Planner
from slimskip.backends.algorithms.planning.summary import Summary, summarise, with_inner_plans
from slimskip.backends.torch import internals
from slimskip.backends.torch.compiled.callbacks import watch_compiled_calls
from slimskip.backends.torch.replay.holding.packing import Hooks, PackedStorage
from slimskip.backends.torch.replay.holding.pieces import Pieces
from slimskip.backends.torch.replay.holding.probation import probation_of
from slimskip.backends.torch.replay.holding.seals import Owners
from slimskip.backends.torch.replay.holding.streams import Streams
from slimskip.backends.torch.replay.planned_recording import PlannedRecording
from slimskip.backends.torch.replay.slots import Group, Slot
from slimskip.backends.torch.replay.values import Replay, Value
from slimskip.backends.torch.replay.watching.collector import CollectorAtRest
from slimskip.backends.torch.replay.watching.tape import Tape


class _Node(Group):
    """The slots of one node of the autograd graph."""

    __slots__ = ("due", "hooks", "leases")

    def __init__(self, owners: Owners, leases: Leases[Value], hooks: Hooks | None) -> None:
        super().__init__(owners)
        self.leases, self.hooks, self.due = leases, hooks, 0

    def make(self, values: list[Value], streams: Streams) -> dict[Value, Tensor]:
        early = self.leases.starting(self.due)
        if not values and not early:
            self.leases.end(self.due)
            return {}
        replay = Replay(values, streams, self.owners, early)
        self.leases.end(self.due)
        if self.hooks:
            for value in replay.at_hand:  # a replay only starts from these, and has unpacked them
                self._pack(value, values)
        return replay.run(partial(self._offer, values)) if replay.wanted else replay.at_hand

    def _offer(self, wanted_now: list[Value], value: Value, tensor: Tensor) -> None:
        if self.leases.grant(value, self.due):
            value.hold(tensor)
            self._pack(value, wanted_now)

    def _pack(self, value: Value, wanted_now: list[Value]) -> None:
        """What is held for a later node waits with the user's hooks, as a saved tensor would."""
        tensor, is_for_later = value.tensor, value.call is not None and value not in wanted_now
        if self.hooks and is_for_later and isinstance(tensor, Tensor):
            value.tensor = PackedStorage(tensor, self.hooks)


class PlannedTape(Tape):
    """When the forward pass ends, `on_plan` gets the plan's summary, and whether it is new."""

    recording: PlannedRecording
    is_new_work = True  # unless the step has run before, although not under a plan

    def __init__(
        self, planner: Planner, owner: object, on_plan: Callable[[Summary, bool], None]
    ) -> None:
        super().__init__(PlannedRecording(planner, internals.saved_tensor_hooks(False)))
        self._probation = self.recording.probation = probation_of(planner)
        if self.is_new_work and not planner.known:
            allocator.forget_peak()
        self.owners = [] if owner is None else [weakref.ref(owner)]
        self.goal, self._on_plan = planner.goal, on_plan
        self.watches_views |= planner.goal.max_bytes is not None
        self._leases = Leases[Value]()
        self._nodes: dict[int, _Node] = {}
        self._pieces = Pieces()
        self._collector = CollectorAtRest(planner)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Compiled parts stay compiled, and get plans of their own if they can."""
        watch_compiled_calls()
        return True

    def group_for(self, slot: Slot) -> Group:
        tick = self._note(slot)
        self.recording.offer_saved(slot)
        if tick not in self._nodes:
            self._nodes[tick] = _Node(self.owners, self._leases, self.recording.hooks)
        return self._nodes[tick]

    def note_kept(self, slot: Slot) -> None:
        self._note(slot)

    def _note(self, slot: Slot) -> int:
        tick: int = internals.next_node_number.call()
        self.recording.slots.append((tick, weakref.ref(slot)))
        return tick

    def before_unpack(self, slot: Slot) -> None:
        if isinstance(slot.group, _Node) and slot.group.leases is self._leases:
            self._plan(is_retained=internals.keeps_graph())

    def begin(self) -> None:
        self._collector.begin()
        super().begin()

    def end(self, failed: bool) -> None:
        super().end(failed)
        try:
            if not failed:
                self._plan()
                if self._probation:
                    self._probation.finish()
        finally:
            self.recording.close()
            self._collector.end(failed)  # only now, as the step's account has been freed

    def before_plan(self) -> None:
        """For a subclass, which may have more to tell the recording."""

    def summary_of(self, recording: PlannedRecording, known: Known, is_new: bool) -> Summary:
        plan = with_inner_plans(known.plan, recording.ops, recording.inner_plans)
        return summarise(plan, recording.unreplayable_bytes())

    def _plan(self, is_retained: bool = False) -> None:
        """Plan what has been recorded, and start a new recording for whatever follows."""
        self.before_plan()
        recording, leases, nodes = self.recording, self._leases, self._nodes
        planner = recording.forecast.planner
        self.recording, self._leases, self._nodes = (
            PlannedRecording(planner, recording.hooks),
            Leases(),
            {},
        )
        self.recording.probation = self._probation
        saves, goal = any(slot() for _, slot in recording.slots), planner.goal
        is_checked = goal.max_bytes is not None and not (goal.is_automatic or self._pieces.count)
        try:
            if not recording.ops or not (saves or is_checked):
                return
            known, is_new = self._pieces.plan(recording, is_retained)
        finally:
            recording.close()
        if not saves and fit.fits(known.plan.peak, goal.max_bytes):
            return  # it was planned only to check its budget
        values = list(filter(None, (reference() for reference in recording.values)))
        leases.follow(known.plan, values)
        if goal.max_bytes is not None:
            let_go = (x for x in values if x.tensor is None and x.index in recording.dropped)
            leases.catch_up(x for x in let_go if x.index in known.kept)
        first_nodes = dict[int, _Node]()
        for tick, node in nodes.items():
            node.due = recording.op_at(tick)
            # An op in place saves on both sides of autograd's clone, and one replay serves both.
            if (first := first_nodes.setdefault(node.due, node)) is not node:
                first.slots += node.slots
                node.slots = first.slots
        for value in recording.forecast.kept():
            leases.grant(value, len(recording.ops))
        self._on_plan(self.summary_of(recording, known, is_new), is_new)
