"""The ops of one forward pass, as values and calls for backward and as a graph for the planner."""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from slimskip.backends.algorithms.planning.forecast import Forecast
from slimskip.backends.algorithms.planning.graph import Graph, Op, last_uses
from slimskip.backends.algorithms.planning.planner import Known, Planner
from slimskip.backends.algorithms.planning.summary import (
    InnerPlan,
    unreplayable_bytes,
    with_inner_plans,
)
from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow import devices
from slimskip.backends.tensorflow.ops import costs, pieces, recurrent, traits
from slimskip.backends.tensorflow.planning import order
from slimskip.backends.tensorflow.planning.custom_gradients import CustomGradient
from slimskip.backends.tensorflow.planning.overheads import Overheads
from slimskip.backends.tensorflow.planning.own_passes import Footprint
from slimskip.backends.tensorflow.tensors import differentiable
from slimskip.backends.tensorflow.values import RecordedOp, Value, is_numeric, is_vector

# Measured on a U-Net, a repeated forward pass adds 0.38 of a step here, and 0.25 on torch.
_SLOWDOWN = 1.5

_COPIED = "it is copied between two devices"
_VARIES = "a GPU may round what it comes from in another way, which could change an index or a mask"


class TapedOp(NamedTuple):
    """One op, with all that its gradient needs. `attrs` alternates names and values."""

    number: int
    kind: str
    attrs: tuple[Any, ...]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    saved: Sequence[Value]
    wanted: Sequence[bool]
    custom: CustomGradient | None = None

    @property
    def named_attrs(self) -> dict[str, Any]:
        return _named(self.attrs)

    @property
    def can_save(self) -> bool:
        values = (*self.inputs, *self.outputs)
        return any(x.call for x in values) and all(is_numeric(x.dtype) for x in values)


class Recording:
    """With a budget, memory is counted by bounds. `has_budget` asks for that under any goal."""

    def __init__(self, planner: Planner, has_budget: bool = False) -> None:
        self.forecast = Forecast[Value](planner)
        self.values: list[weakref.ref[Value]] = []
        self.obstacles: dict[int, str] = {}
        self.edges: list[order.Edges] = []
        # Views, and ops on vectors alone, cost no memory.
        self._ops: dict[int, tuple[Op, costs.Cost]] = {}
        self._bytes_on: Counter[str | None] = Counter()
        self._read: set[int] = set()
        self.has_budget = has_budget or planner.goal.max_bytes is not None
        self.overheads = Overheads(self.forecast.sizes)
        self._deaths: dict[int, int] = {}
        self._inner_plans: list[InnerPlan] = []

    def note_death(self, memory: int) -> None:
        """Eager code may hold a tensor beyond its last reader. Call this when it lets go."""
        self._deaths[memory] = len(self.edges)

    def add_input(self, value: Value) -> Value:
        if not is_vector(value):
            value.memory = self.forecast.number(None, value.size)
        return value

    def add(
        self,
        kind: str,
        attrs: tuple[Any, ...],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        wanted: Sequence[bool],
        run: Callable[[list[Tensor]], Sequence[Tensor]] | str,
        device: str | None,
        passed_on: Iterable[Value] = (),
        custom: CustomGradient | None = None,
    ) -> TapedOp:
        """`wanted` says which inputs get a gradient. `run` runs the op again, or says why not.

        `passed_on` are inputs that the op only hands on, and that no replay will read.
        """
        number = len(self.edges)
        self._read.update(value.maker for value in (*inputs, *passed_on))
        flows = [x.maker for x, each in zip(inputs, wanted, strict=True) if each and x.maker >= 0]
        self.edges.append(
            order.Edges([x.maker for x in inputs if x.maker >= 0], flows, any(wanted))
        )
        for position, value in enumerate(outputs):
            value.maker, value.position = number, position
        if kind == "ReadVariableOp" or not inputs:
            outputs = [self.add_input(value) for value in outputs]
            return TapedOp(number, kind, attrs, inputs, outputs, (), wanted)
        if kind in recurrent.KINDS:
            recurrent.size_reserve(_named(attrs), inputs, outputs)
        device = _home_of(inputs, outputs, device)
        is_view = kind in traits.VIEWS
        if is_view and _crosses(inputs[0], device):
            is_view, run = False, _COPIED
        else:
            inputs = [self._as_read(value, kind, device) for value in inputs]
        may_vary = any(x.may_vary for x in inputs)
        if callable(run) and may_vary and traits.is_choice(kind, outputs):
            run = _VARIES
        may_vary = may_vary or (devices.is_gpu(device) and traits.varies_on_gpu(kind))
        source = None  # of a cut whose results share its memory
        if self.has_budget and callable(run) and not is_view:
            source = pieces.source_of(kind, _named(attrs), inputs, outputs)
        shared = inputs[0] if is_view else source
        made = [value for value in outputs if shared is None and not is_vector(value)]
        for value in made:
            value.index = value.memory = self.forecast.number(kind, value.size)
            value.device = device
            self._bytes_on[device] += value.size
            if isinstance(run, str):
                self.obstacles[value.index] = run
        if is_view:
            view, viewed = outputs[0], inputs[0]
            view.memory, view.device, view.is_piece = viewed.memory, viewed.device, viewed.is_piece
        elif source is not None:
            pieces.share_memory(kind, source, outputs)
        remade = outputs if shared is not None and shared.call else made
        if callable(run):
            call = RecordedOp(run, inputs, number, [weakref.ref(value) for value in remade])
            for value in remade:
                value.call = call if source is None else pieces.call_for(value, kind, call)
                value.may_vary = may_vary and differentiable(value)
                self.values.append(weakref.ref(value))
                if not self.forecast.keeps(value):
                    value.tensor = None
        if self.has_budget and not is_view:
            self.overheads.note_op(kind, inputs, outputs, any(wanted), is_cut=source is not None)
        saved = traits.saved_by(kind, inputs, outputs, wanted)
        saved = list(custom.held_among(inputs)) if custom else saved
        taped = TapedOp(number, kind, attrs, inputs, outputs, saved, wanted, custom)
        if not is_view and (made or _memories(inputs)):
            cost = costs.cost_of(kind, taped.named_attrs, inputs, outputs)
            if self.has_budget:
                cost = costs.with_allowance(cost, kind, [*inputs, *outputs])
            op = _describe(taped, cost, _memories(made), callable(run), device)
            if self.has_budget:
                op = pieces.without_gradients_of_rows(op, inputs, self.forecast.sizes)
            self._ops[number] = op, cost
        return taped

    def allow_for_unknown_gradient(self, taped: TapedOp, held: int = 0) -> None:
        """A budget takes it to hold its arguments, its results and `held` bytes, and scratch."""
        if not (self.has_budget and any(taped.wanted) and taped.number in self._ops):
            return
        op, cost = self._ops[taped.number]
        largest = max(value.size for value in (*taped.inputs, *taped.outputs))
        forward, backward = (times * largest for times in costs.ALLOWANCE)
        makes = (*op.makes, self.forecast.number(traits.HIDDEN, held))
        op = op._replace(makes=makes, saves=(*op.reads, *makes), replayable=False)
        self._ops[taped.number] = op._replace(scratch=forward, backward_scratch=backward), cost
        self.overheads.note_unknown_gradient()

    def add_own_pass(
        self,
        inputs: list[Value],
        outputs: list[Value],
        wanted: list[bool],
        footprint: Footprint,
        device: str | None,
    ) -> TapedOp:
        """A loop that keeps its inputs, and runs again in a backward pass of its own."""
        self.pin(inputs, traits.RECOMPUTES_ITSELF)
        why = traits.RECOMPUTES_ITSELF
        taped = self.add(traits.HIDDEN, (), inputs, outputs, wanted, why, device)
        if taped.number in self._ops and any(wanted):
            op, cost = self._ops[taped.number]
            held = self.forecast.number(traits.HIDDEN, footprint.held)
            cost = cost._replace(moved=cost.moved + 2 * footprint.spared)
            op = op._replace(makes=(*op.makes, held), saves=(*op.reads, held), is_fused=True)
            op = op._replace(scratch=footprint.scratch, backward_scratch=footprint.backward_scratch)
            self._ops[taped.number] = op, cost
            repeated = footprint.repeats * cost.time(devices.is_gpu(device))
            self._inner_plans.append(InnerPlan(footprint.spared, 0, repeated))
            if self.has_budget:
                for kind in footprint.kinds:
                    self.overheads.note_gradient(kind, outputs)
        return taped

    def _as_read(self, value: Value, kind: str, device: str | None) -> Value:
        """An op holds on to an input that it should not get from a replay."""
        needs_bits = value.may_vary and kind in traits.SELECTIONS
        if not value.call or not (needs_bits or _crosses(value, device)):
            return value
        self.pin([value], _VARIES if needs_bits else _COPIED)
        return value.held()

    def pin(self, values: Iterable[Value], obstacle: str) -> None:
        """Something that we have not taken over holds these, so making them again would not pay."""
        self.obstacles = (
            dict.fromkeys(_memories(x for x in values if x.call), obstacle) | self.obstacles
        )

    def walk(self, results: Iterable[Value]) -> list[int]:
        return order.walk_of_tape(self.edges, {value.maker for value in results}, self._read)

    def plan(
        self, walk: Sequence[int], outliving: Callable[[], Iterable[Value]]
    ) -> tuple[Known, bool, order.Places, Counter[str]]:
        """The plan, whether it is new, each op's place in it, and what must be kept and why."""
        reached, forecast = set(walk), self.forecast
        numbers = [at for at in order.forward_order(self.edges, walk) if at in self._ops]
        main = max(filter(None, self._bytes_on), key=self._bytes_on.__getitem__, default=None)
        ops = [self._as_planned(*self._ops[at], main, at in reached) for at in numbers]

        def describe() -> Graph:
            deaths = dict(self._deaths) if self.has_budget else {}
            forecast.follow(None)  # or what we hold ourselves would seem to outlive the pass
            dropped = last_uses(ops, len(forecast.sizes), set(_memories(outliving())))
            _postpone(dropped, deaths, numbers)
            extra = self.overheads.total(len(self.edges)) if self.has_budget else 0
            return Graph(ops, forecast.sizes, dropped, extra, _SLOWDOWN, self.has_budget)

        known, is_new = forecast.plan_for(forecast.structure(ops), describe)
        known = known._replace(plan=with_inner_plans(known.plan, ops, self._inner_plans))
        places = order.places_in_order(numbers, walk)
        return known, is_new, places, unreplayable_bytes(ops, forecast.sizes, self.obstacles)

    def _as_planned(self, op: Op, cost: costs.Cost, main: str | None, is_reached: bool) -> Op:
        device = str(op.device) if op.device else main
        op = op._replace(cost=cost.time(devices.is_gpu(device)), device=device)
        if not self.obstacles.keys().isdisjoint(op.makes):
            op = op._replace(replayable=False)
        return op if is_reached else op._replace(saves=(), gradients=(), shares=())


def _postpone(dropped: list[int | None], deaths: Mapping[int, int], numbers: Sequence[int]) -> None:
    """`deaths` counts ops as they ran, and `dropped` in the plan's order, that of `numbers`."""
    ends = [0] * (max((*numbers, *deaths.values()), default=0) + 2)
    for place, number in enumerate(numbers):
        ends[number + 1] = place + 1
    ends = list(itertools.accumulate(ends, max))
    for memory, count in deaths.items():
        if memory >= 0 and (last_read := dropped[memory]) is not None:
            dropped[memory] = max(last_read, ends[count])


def _named(attrs: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip(attrs[::2], attrs[1::2], strict=True))


def _home_of(inputs: Sequence[Value], outputs: Sequence[Value], device: str | None) -> str | None:
    """Only large floats tell devices apart. Shapes and indices often live on the host.

    An op that makes none counts with its inputs, or else with most of the step.
    """
    if device and any(differentiable(x) and not is_vector(x) for x in outputs):
        return device
    return next((value.device for value in inputs if value.device), None)


def _crosses(value: Value, device: str | None) -> bool:
    return bool(device and value.device and value.device != device)


def _memories(values: Iterable[Value]) -> tuple[int, ...]:
    return tuple(value.memory for value in values if value.memory >= 0)


def _describe(
    taped: TapedOp, cost: costs.Cost, makes: tuple[int, ...], replayable: bool, device: str | None
) -> Op:
    """The op gets its price once its device is settled."""
    flowing = [value for value, each in zip(taped.inputs, taped.wanted, strict=True) if each]
    shared = (x for x in flowing if taped.kind in traits.SUMS and x.shape == taped.outputs[0].shape)
    return Op(
        _memories(taped.inputs),
        makes,
        0,
        replayable,
        _memories(taped.saved),
        _memories(flowing),
        _memories(shared),
        scratch=cost.scratch,
        backward_scratch=cost.backward_scratch,
        device=device,
    )
