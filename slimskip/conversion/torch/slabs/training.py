"""Deciding for each kind of step whether it runs in slabs, and running it as one autograd node."""

import collections
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from slimskip.backends.algorithms.planning.planner import MOST_PLANS
from slimskip.backends.algorithms.planning.summary import Summary
from slimskip.backends.algorithms.slabs.executor import Execution
from slimskip.backends.algorithms.slabs.program import Node, Program
from slimskip.backends.algorithms.slabs.schedule import Request, Schedule, Scheduler
from slimskip.backends.algorithms.tracing.building import Unstageable
from slimskip.backends.interrupts import InterruptDeferred
from slimskip.backends.structures import flatten, rebuild
from slimskip.backends.torch import internals
from slimskip.backends.torch.guards import refuse_second_derivative
from slimskip.backends.torch.replay.admission import can_plan
from slimskip.backends.torch.slabs.ops import TorchSlabOps
from slimskip.conversion.goals import LEAST_SAVING, Scope
from slimskip.conversion.torch.slabs.attempt import attempt, undoing
from slimskip.conversion.torch.slabs.guard import Guard
from slimskip.conversion.torch.slabs.tracing import Step, is_image, obstacle_in, record
from slimskip.conversion.torch.slabs.variables import variables_of
from slimskip.tiling.runners import default_axes

_MOST_COST = 3.0  # forward passes
_NO_HELP = "they would save little more"


class _Verdict(NamedTuple):
    """For one kind of step. Without a `plan`, it keeps to recomputing because of `obstacle`."""

    plan: Summary | None
    obstacle: str = ""


class Slabs:
    """Belongs to one converted model with a budget."""

    def __init__(self) -> None:
        self._verdicts: dict[tuple[Hashable, tuple[int, ...]], _Verdict] = {}
        self._schedules: dict[Hashable, Schedule] = {}

    def __call__(
        self, scope: Scope, model: nn.Module, run: Callable[..., Any], arguments: Any
    ) -> list[Any]:
        """The step's result in a list, or nothing if it is left to recomputing."""
        goal, images = scope.planner.goal, list(filter(is_image, flatten(arguments)))
        if not can_plan(goal.mode, scope.subject, False):
            return []
        scope.why_no_slabs = ""
        if not images or not any(is_lazy(x) or x.ndim > 2 for x in model.parameters()):
            return []
        if obstacle := obstacle_in(model, arguments):
            scope.why_no_slabs = obstacle
            return []
        key, device = _kind_of(model, arguments), images[0].device
        verdict = self._verdicts.get(key) or self._of_a_larger_step(*key)
        if verdict is None and (names := [x.name for x in variables_of(model) if x.is_iterator]):
            verdict = _Verdict(None, f"it uses the iterator `{names[0]}`, which cannot be put back")
            _remember(self._verdicts, key, verdict)
        if verdict is None:
            with InterruptDeferred():
                done = attempt(scope, model, run, arguments, device)
            if done:
                _remember(self._verdicts, key, _Verdict(None))
                return done
        if verdict is None or verdict.plan is not None:
            # The trace is undone, unless it becomes the step.
            with InterruptDeferred(), undoing(model, arguments, device) as undo:
                try:
                    step = record(model, run, arguments, default_axes(False, model, images[0].ndim))
                    verdict = verdict or self._judge(scope, step)
                except Unstageable as error:
                    verdict = _Verdict(None, str(error))
                _remember(self._verdicts, key, verdict)
                if verdict.plan is not None:
                    schedule = self._schedule(scope, step, verdict.plan)
                    undo.pop_all()
            if verdict.plan is not None:
                results = [run_in_slabs(step, schedule)]
                with InterruptDeferred():  # Python runs when the trace's fake tensors die
                    del step
                return results
        scope.why_no_slabs = verdict.obstacle
        return []

    def _of_a_larger_step(self, kind: Hashable, sizes: tuple[int, ...]) -> _Verdict | None:
        """If recomputing fitted that, it fits this one."""
        for (other, larger), verdict in self._verdicts.items():
            fitted = other == kind and verdict == _Verdict(None)
            if fitted and all(map(int.__le__, sizes, larger)):
                return verdict
        return None

    def _judge(self, scope: Scope, step: Step) -> _Verdict:
        goal = scope.planner.goal
        assert goal.max_bytes is not None
        try:
            plan = step.script.plan(goal)
        except RuntimeError as error:
            raise Unstageable(f"it cannot be planned without data ({error})") from error
        if plan is None or plan.peak_bytes <= goal.max_bytes:
            return _Verdict(None)
        scheduler = Scheduler(step.program, on_cpu=step.on_cpu)
        request = Request(goal.max_bytes, _MOST_COST, True)
        # Slabs round differently, which is not worth it for the last few per cent.
        worthwhile = min(goal.max_bytes, int((1 - LEAST_SAVING) * plan.peak_bytes))
        if scheduler.schedule(request._replace(max_bytes=worthwhile)).peak > worthwhile:
            least = scheduler.least_bytes(request._replace(max_bytes=worthwhile))
            if least > (1 - LEAST_SAVING) * plan.peak_bytes:
                return _Verdict(None, _NO_HELP)
        return _Verdict(plan)

    def _schedule(self, scope: Scope, step: Step, plan: Summary) -> Schedule:
        """Raises `BudgetError` if even slabs do not fit."""
        max_bytes, program = scope.planner.goal.max_bytes or 0, step.program
        key = program.signature(), step.on_cpu
        if (schedule := self._schedules.get(key)) is None:
            scheduler = Scheduler(program, on_cpu=step.on_cpu)
            request = Request(max_bytes, _MOST_COST, True)
            schedule = scheduler.schedule(request)
            if schedule.peak > max_bytes:
                schedule = scheduler.schedule(
                    request._replace(max_bytes=(least := scheduler.least_bytes(request)))
                )
                schedule = schedule if schedule.peak <= max_bytes else schedule._replace(peak=least)
            _remember(self._schedules, key, schedule)
        scope.why_no_slabs = ""
        repeated = max(0.0, 3 * schedule.cost - 3)
        summary = Summary(
            schedule.peak, plan.plain_peak_bytes, repeated, (), slabs=_in_slabs(program, schedule)
        )
        scope.on_plan(summary, False)
        return schedule


_of_scope = weakref.WeakKeyDictionary[Scope, Slabs]()


def step_in_slabs(
    scope: Scope, model: nn.Module, run: Callable[..., Any], arguments: Any
) -> list[Any]:
    return _of_scope.setdefault(scope, Slabs())(scope, model, run, arguments)


def _remember(known: dict[Any, Any], key: Any, value: Any) -> None:
    known[key] = value
    if len(known) > MOST_PLANS:
        del known[next(iter(known))]


def _kind_of(model: nn.Module, arguments: Any) -> tuple[Hashable, tuple[int, ...]]:
    """All that is likely to change a step's memory: the sizes, and the rest."""
    leaves = flatten(arguments)
    tensors = [leaf for leaf in leaves if torch.is_tensor(leaf)]
    kind = (
        tuple((x.ndim, x.dtype, x.device, x.requires_grad) for x in tensors),
        tuple(leaf for leaf in leaves if isinstance(leaf, bool | str)),
        tuple((x.dtype, x.requires_grad) for x in model.parameters()),
        tuple(x.training for x in model.modules()),
        tuple(map(torch.is_autocast_enabled, ("cpu", "cuda"))),
    )
    return kind, tuple(size for x in tensors if not x.is_nested for size in x.shape)


def _in_slabs(program: Program, schedule: Schedule) -> tuple[tuple[str, int], ...]:
    found: collections.Counter[str] = collections.Counter()
    for at, counts in schedule.slabs.items():
        name = program.nodes[at].where.partition(": `")[0]
        found[name] = max(found[name], *map(math.prod, counts))
    return tuple((name, count) for name, count in found.items() if count > 1)


class _InSlabs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, step: Step, schedule: Schedule, nodes: Sequence[Node], *given: Tensor
    ) -> tuple[Tensor, ...]:
        program = step.program
        stores = {node: tensor.detach() for node, tensor in zip(nodes, given, strict=True)}
        ctx.execution, ctx.nodes = Execution(program, schedule, stores), nodes
        with internals.without_autocast():  # its casts are in the program
            ctx.execution.forward(TorchSlabOps())
        ctx.outputs = program.outputs
        results = [ctx.execution.stores.pop(node) for node in program.outputs]
        pairs = zip(program.outputs, results, strict=True)
        ctx.mark_non_differentiable(*(x for node, x in pairs if not node.needs_gradient))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*given)
        ctx.guard = Guard(step, results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("A model that runs in slabs")
        if ctx.guard is not None:
            ctx.guard.check()
        _ = ctx.saved_tensors  # raises in a second backward
        gradients = {
            node: each for node, each in zip(ctx.outputs, upstream, strict=True) if each is not None
        }
        keeps = internals.keeps_graph()
        with internals.without_autocast():
            found = ctx.execution.backward(TorchSlabOps(), gradients, keeps=keeps)
        if not keeps:
            ctx.execution = ctx.guard = None
        return None, None, None, *(found.get(node) for node in ctx.nodes)


def run_in_slabs(step: Step, schedule: Schedule) -> Any:
    given = {node: tensor for node, tensor in step.given.items() if node in step.program.position}
    results = iter(_InSlabs.apply(step, schedule, list(given), *given.values()))
    return rebuild(step.structure, (next(results) if x is None else x for x in step.leaves))
