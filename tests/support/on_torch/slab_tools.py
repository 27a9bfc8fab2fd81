"""Running a model in slabs that is too small for a budget to cut."""

from slimskip.backends.algorithms.planning.planner import Planner
from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.algorithms.slabs.schedule import Scheduler, SlabRequest
from slimskip.conversion.torch.slabs.execution import SlabStep
from slimskip.conversion.torch.slabs.forward_pass import ForwardPass


def on_fakes(model, x):
    forward = ForwardPass(Planner(Goal(max_bytes=1)), model, ((x,), {}), at_once=True)
    forward.run(model.forward)
    return forward, SlabStep(model, forward.recorded(), forward.inputs)


def in_slabs(model, x, shares=None, most_cost=3.0):
    forward, step = on_fakes(model, x)
    shares = shares or dict.fromkeys(range(2, x.ndim), 0.4)
    schedule = Scheduler(step.program).schedule(
        SlabRequest(0, most_cost, trains=True, shares=shares)
    )
    return forward.outline.filled(step.run(schedule))
