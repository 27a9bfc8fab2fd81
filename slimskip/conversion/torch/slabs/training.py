"""Deciding for each kind of step whether it runs in slabs."""

import collections
import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from slimskip.backends.algorithms.planning import fit
from slimskip.backends.algorithms.planning.fit import BudgetError
from slimskip.backends.algorithms.planning.planner import MOST_PLANS, Planner
from slimskip.backends.algorithms.planning.summary import Summary
from slimskip.backends.algorithms.slabs.program import Program
from slimskip.backends.algorithms.slabs.schedule import Scheduler, SlabRequest, SlabSchedule
from slimskip.backends.algorithms.tracing.building import Unstageable
from slimskip.backends.interrupts import InterruptDeferred
from slimskip.backends.structures import flatten
from slimskip.backends.torch import internals
from slimskip.backends.torch.replay.admission import can_plan
from slimskip.backends.torch.tracing.rehearsal import plan_of
from slimskip.conversion.scope import Scope
from slimskip.conversion.shortfalls import LEAST_SAVING
from slimskip.conversion.torch.rules.rule import is_replaced
from slimskip.conversion.torch.slabs.execution import SlabStep, is_image
from slimskip.conversion.torch.slabs.forward_pass import ForwardPass

_MOST_COST = 3.0  # forward passes

Kind = tuple[Hashable, tuple[int, ...]]  # all but the inputs' sizes, and those


class _Known:
    """Of one model. `plans` has what recomputing would need, or None where that fitted."""

    def __init__(self) -> None:
        self.plans: dict[Kind, Summary | None] = {}
        self.schedules: dict[Hashable, SlabSchedule] = {}

    def recomputing_fits(self, kind: Kind) -> bool:
        """If it fitted a step, it fits any smaller one."""
        fitted = (sizes for (rest, sizes), x in self.plans.items() if rest == kind[0] and not x)
        return any(all(map(int.__le__, kind[1], larger)) for larger in fitted)


_known = weakref.WeakKeyDictionary[Planner, _Known]()


def step_in_slabs(
    scope: Scope, model: nn.Module, call: Callable[..., Any], arguments: Any
) -> list[Any]:
    """The step's result in a list, or nothing if it is known to keep to recomputing."""
    if not can_plan(scope.planner.goal.mode, scope.subject, False):
        return []
    has_kernels = any(is_lazy(x) or x.ndim > 2 for x in model.parameters())
    is_of_images = has_kernels and any(map(is_image, flatten(arguments)))
    scope.why_no_slabs = _obstacle_in(model, arguments) if is_of_images else ""
    if scope.why_no_slabs or not is_of_images:
        return []
    known, kind = _known.setdefault(scope.planner, _Known()), _kind_of(model, arguments)
    if not known.plans.get(kind) and known.recomputing_fits(kind):
        return []
    with InterruptDeferred():  # Python runs when fake tensors die, and would swallow a Ctrl-C
        forward = ForwardPass(scope.planner, model, arguments, at_once=kind in known.plans)
        if done := forward.run(call):
            return _recomputed(scope, forward, kind, done)
        try:
            step = SlabStep(model, forward.recorded(), forward.inputs)
            plan = known.plans.get(kind) or _plan_that_slabs_beat(scope, forward, step)
        except Unstageable as error:
            scope.why_no_slabs = str(error)
            return _recomputed(scope, forward, kind, forward.for_real())
        _remember(known.plans, kind, plan)
        schedule, outline = schedule_for(scope, step, plan), forward.outline
        del forward
    return [outline.filled(step.run(schedule))]


def _obstacle_in(model: nn.Module, arguments: Any) -> str:
    """Why it cannot run in slabs, as far as that shows before it runs."""
    if internals.has_global_hooks():
        return "hooks are registered for all modules, and would be skipped"
    for name, module in model.named_modules():
        if module is not model and internals.has_hooks(module):
            return f"`{name}` has a hook, which would be skipped"
        if isinstance(module, torch.jit.ScriptModule):
            return "it has a scripted module"
        if is_replaced(module):
            return f"`{name or type(model).__name__}` is a fused block"
    tensors = [*filter(torch.is_tensor, flatten(arguments)), *model.parameters(), *model.buffers()]
    if any(map(is_lazy, tensors)):
        return "its weights do not exist yet. Call it once on a small input"
    if any(internals.has_own_ops(type(x)) or x.layout != torch.strided for x in tensors):
        return "it has sparse, sharded or quantised tensors"
    return ""


def _recomputed(scope: Scope, forward: ForwardPass, kind: Kind, done: list[Any]) -> list[Any]:
    """Raises `BudgetError` if the plan does not fit, or if the pass has no result to give."""
    tape, plans = forward.tape, _known[scope.planner].plans
    scope.why_no_slabs = scope.why_no_slabs or tape.obstacle
    earlier = plans.pop(kind, None)
    for plan, is_new in tape.plans:
        scope.on_plan(plan, is_new)
    # If steps of one kind differ, the next may need slabs again.
    _remember(plans, kind, earlier if done else None)
    if not done:
        raise BudgetError(
            f"This step of {scope.subject} began in slabs, but {tape.obstacle}. Call it again to "
            f"recompute instead. Received: max_bytes={scope.planner.goal.max_bytes}"
        )
    return done


def _plan_that_slabs_beat(scope: Scope, forward: ForwardPass, step: SlabStep) -> Summary:
    """Raises `Unstageable` if the step had better keep to recomputing."""
    goal, plans = scope.planner.goal, forward.tape.plans
    assert goal.max_bytes is not None
    try:
        plan = plans[0][0] if plans else plan_of(forward.recorded(), forward.inputs, goal)
    except RuntimeError as error:
        raise Unstageable(f"it cannot be planned without data ({error})") from error
    peak = (plan.least_if_held or plan.peak_bytes) if plan else 0
    if plan is None or fit.fits(peak, goal.max_bytes):
        raise Unstageable("")
    # Slabs round differently, which is not worth it for the last few per cent.
    worthwhile = int((1 - LEAST_SAVING) * peak)
    scheduler = Scheduler(step.program, on_cpu=step.on_cpu)
    request = SlabRequest(min(goal.max_bytes, worthwhile), _MOST_COST, True)
    is_short = not fit.fits(scheduler.schedule(request).peak, request.max_bytes)
    # Still, a budget that they meet is accepted, since an earlier error may have named it.
    if is_short and scheduler.least_bytes(request) > max(worthwhile, goal.max_bytes):
        raise Unstageable("they would save little more")
    return plan


def schedule_for(scope: Scope, step: SlabStep, plan: Summary) -> SlabSchedule:
    """Raises `BudgetError` if even slabs do not fit. `plan` is that of recomputing."""
    max_bytes, program = scope.planner.goal.max_bytes or 0, step.program
    schedules, key = (
        _known.setdefault(scope.planner, _Known()).schedules,
        (program.signature(), step.on_cpu),
    )
    if (schedule := schedules.get(key)) is None:
        scheduler = Scheduler(program, on_cpu=step.on_cpu)
        request = SlabRequest(max_bytes, _MOST_COST, True)
        schedule = scheduler.schedule(request)
        if not fit.fits(schedule.peak, max_bytes):
            least = scheduler.least_bytes(request)
            schedule = scheduler.schedule(request._replace(max_bytes=least))
            schedule = schedule if schedule.peak <= max_bytes else schedule._replace(peak=least)
        _remember(schedules, key, schedule)
    repeated, slabs = max(0.0, 3 * schedule.cost - 3), _in_slabs(program, schedule)
    scope.on_plan(Summary(schedule.peak, plan.plain_peak_bytes, repeated, (), slabs=slabs), False)
    return schedule


def _remember(known: dict[Any, Any], key: Any, value: Any) -> None:
    known[key] = value
    if len(known) > MOST_PLANS:
        del known[next(iter(known))]


def _kind_of(model: nn.Module, arguments: Any) -> Kind:
    """All that is likely to change a step's memory."""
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


def _in_slabs(program: Program, schedule: SlabSchedule) -> tuple[tuple[str, int], ...]:
    found: collections.Counter[str] = collections.Counter()
    for at, counts in schedule.slabs.items():
        name = program.nodes[at].where.partition(": `")[0]
        found[name] = max(found[name], *map(math.prod, counts))
    return tuple((name, count) for name, count in found.items() if count > 1)
