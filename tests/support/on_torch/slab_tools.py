"""Running a model in slabs that is too small for a budget to cut."""

from slimskip.backends.algorithms.planning.planner import Planner
from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.algorithms.slabs.schedule import Request, Scheduler
from slimskip.conversion.torch.slabs.deferral import Deferral
from slimskip.conversion.torch.slabs.execution import SlabStep


def deferred(model, x):
    deferral = Deferral(Planner(Goal(max_bytes=1)), model, ((x,), {}), at_once=True)
    deferral.run(model.forward)
    return deferral, SlabStep(model, deferral.recorded(), deferral.inputs)


def in_slabs(model, x, shares=None, most_cost=3.0):
    deferral, step = deferred(model, x)
    shares = shares or dict.fromkeys(range(2, x.ndim), 0.4)
    schedule = Scheduler(step.program).schedule(Request(0, most_cost, trains=True, shares=shares))
    return deferral.outline.filled(step.run(schedule))
