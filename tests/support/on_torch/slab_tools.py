"""Running a model in slabs that is too small for a budget to cut."""

from slimskip.backends.algorithms.slabs.schedule import Request, Scheduler
from slimskip.conversion.torch.slabs import tracing, training


def in_slabs(model, x, shares=None, most_cost=3.0):
    axes = range(2, x.ndim)
    recorded = tracing.record(model, model.forward, ((x,), {}), axes)
    request = Request(0, most_cost, trains=True, shares=shares or dict.fromkeys(axes, 0.4))
    return training.run_in_slabs(recorded, Scheduler(recorded.program).schedule(request))
