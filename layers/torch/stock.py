"""torch's own modules: whether reading one can stand in for calling it, and what a call does.

Classes of other libraries are known by name, so none of those libraries is imported.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from slimskip.backends.protocols.dense import Moments
from slimskip.backends.torch import internals
from slimskip.backends.torch.guards import is_intercepted

Steps = Sequence[Any]  # modules that are called one after another

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
POOLS = (nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d)
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


def is_stock(module: Any, *types: type) -> bool:
    """Whether it has exactly one of `types`, and no hook. A parametrisation makes a subclass."""
    return type(module) in types and not is_intercepted(module)


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def is_named(module: Any, *names: str) -> bool:
    """`is_stock`, for classes that are known by name."""
    return class_name(type(module)) in names and is_stock(module, type(module))


def rank_of(module: Any) -> int | None:
    """The number of spatial axes in its class's name, such as 2 for `MaxPool2d`.

    A module of too high a rank takes the batch for one sample, and so mixes channels.
    """
    return {"1d": 1, "2d": 2, "3d": 3}.get(type(module).__name__[-2:])


def tensor_of(module: Any, name: str) -> Any:
    """`getattr` for a stock module, which finds a parameter only after a slow, failed search."""
    parameters = internals.parameters(module)
    return (
        parameters[name]
        if name in parameters and name not in module.__dict__
        else getattr(module, name)
    )


def children_of(module: Any) -> list[Any]:
    """Its children in order, with the repeats that `children()` leaves out."""
    return [child for child in internals.children(module).values() if child is not None]


def steps_of(module: nn.Module) -> list[Any]:
    """The modules that do something, in order, with nested `Sequential`s opened."""
    if is_stock(module, nn.Sequential):
        return [step for child in children_of(module) for step in steps_of(child)]
    return [] if is_stock(module, nn.Identity) else [module]


def run_steps(steps: Steps, x: Tensor) -> Tensor:
    for step in steps:
        x = step(x)
    return x


def run_on_concatenation(steps: Steps, *features: Tensor) -> Tensor:
    return run_steps(steps, torch.cat(features, 1))


@torch.no_grad()
def update_statistics(
    norms: Sequence[Any], moments: Sequence[Moments | None], rows: int | None
) -> None:
    """As `nn.BatchNorm` does it, but in a few launches for all of `norms`.

    The variances are biased ones over `rows` values each, or unbiased already if that is None.
    """
    counters, means, variances, buffers, momenta = [], [], [], [], []
    for norm, measured in zip(norms, moments, strict=True):
        tracks = measured and norm.training and norm.track_running_stats
        if measured and tracks and (held := internals.buffers(norm))["running_mean"] is not None:
            counters.append(held["num_batches_tracked"])
            means.append(measured.mean)
            variances.append(measured.variance)
            buffers.append((held["running_mean"], held["running_var"]))
            momenta.append(norm.momentum)
    if not counters:
        return
    # As tensors, since torch would otherwise make one of a number for each member of a list.
    if counted := [counter for counter in counters if counter is not None]:
        internals.foreach_add_(counted, [counted[0].new_ones(())] * len(counted))
    if rows is not None:
        variances = internals.foreach_mul(variances, variances[0].new_full((), rows / (rows - 1)))
    values, running = [*means, *variances], [pair[at] for at in range(2) for pair in buffers]
    # Like torch's own update, this must not invalidate a call that saved the buffer.
    running = running if torch.compiler.is_compiling() else [each.data for each in running]
    dtype = values[0].dtype
    if len(set(momenta)) == 1 and momenta[0] is not None and all(b.dtype == dtype for b in running):
        internals.foreach_lerp_(running, values, momenta[0])
        return
    # In half precision a batch's variance may overflow where the running one would not.
    for buffer, value, momentum, counter in zip(
        running, values, momenta * 2, counters * 2, strict=True
    ):
        change = value - buffer
        buffer += change / counter if momentum is None else change * momentum
