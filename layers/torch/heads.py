"""What `LinearCrossEntropy` and `Decoder` make of a torch head and of their loss's arguments."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from slimskip.backends.algorithms.loss.cross_entropy import Head
from slimskip.backends.algorithms.loss.python_state import PythonState
from slimskip.backends.algorithms.loss.row_check import Obstacle, RowCheck
from slimskip.backends.algorithms.loss.scoring import Objective, Projection
from slimskip.backends.torch import internals
from slimskip.backends.torch.decoder.ops import can_read_weights
from slimskip.backends.torch.loss.following import follow_head, has_values
from slimskip.layers import decoder_checks as checks
from slimskip.layers.torch.skip_sum import check_tensor

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_DISTRIBUTED = ("torch.distributed.fsdp", "torch.nn.parallel")


def projection(head: nn.Module, cap: float | None, mode: str) -> Projection:
    last = head
    while isinstance(last, nn.Sequential) and _runs_as(last, nn.Sequential) and len(last):
        last = last[-1]
    is_linear = mode != "plain" and type(head) is nn.Linear and can_read_weights(head)
    linear = Head(head.weight, head.bias) if is_linear else None
    ends_in_softmax = _runs_as(last, nn.Softmax)
    return checks.check_projection(
        Projection(head, linear, cap, ends_in_softmax, partial(_call_in_eval_mode, head))
    )


def _runs_as(module: nn.Module, kind: type[nn.Module]) -> bool:
    is_kind = isinstance(module, kind)  # a scripted module's class has no readable `forward`
    return is_kind and type(module).forward is kind.forward and "forward" not in module.__dict__


def _call_in_eval_mode(head: nn.Module, features: Tensor) -> Any:
    training = [each for each in head.modules() if each.training]
    try:
        for each in training:
            each.training = False
        return head(features)
    finally:
        for each in training:
            each.training = True


def takes_chunks(head: nn.Module, features: Tensor) -> bool:
    return checks.takes_chunks(_name(head), _obstacle(head, features, features.shape))


def check_steps_apart(head: nn.Module, features: Tensor) -> None:
    # A batch of one row has no other to mix with, but the steps would be such rows.
    obstacle = _obstacle(head, features, (max(2, len(features)), features.shape[-1]))
    if not (obstacle is Obstacle.DISTRIBUTED and _runs_as(head, nn.Linear)):
        checks.check_steps_apart(_name(head), obstacle, features.ndim)


def _name(head: nn.Module) -> str:
    return f"`{type(head).__name__}`"


def _obstacle(head: nn.Module, features: Tensor, shape: Sequence[int]) -> Obstacle | None:
    norms = (each for each in head.modules() if isinstance(each, _BATCH_NORMS))
    if any(norm.training or norm.running_mean is None for norm in norms):
        return Obstacle.BATCH_NORM
    if not has_values(features) or (type(head) is nn.Linear and can_read_weights(head)):
        return None
    if any(map(_is_distributed, head.modules())):
        return Obstacle.DISTRIBUTED
    state = PythonState(head.modules(), _is_made_by_a_hook)
    settings = features.dtype, torch.is_grad_enabled()
    check = RowCheck(head, partial(follow_head, features), state, settings)
    return check.obstacle(head, _name(head), shape)


def _is_distributed(module: nn.Module) -> bool:
    """Each of its calls talks to the other processes, which may have another number of chunks."""
    return any(kind.__module__.startswith(_DISTRIBUTED) for kind in type(module).__mro__)


def _is_made_by_a_hook(module: nn.Module, name: str) -> bool:
    """Pruning and the older `weight_norm` compute a module's weight before each call."""
    hooks = internals.forward_pre_hooks(module).values()
    is_reweighted = any(type(hook).__module__.startswith("torch.nn.utils.") for hook in hooks)
    return is_reweighted and isinstance(vars(module).get(name), Tensor)


def objective(
    source: str,
    leading: Sequence[int],
    targets: Tensor | None,
    weights: Tensor | None,
    mask: Tensor | None,
    settings: tuple[object, object, object],
    function: Any = None,
) -> Objective | None:
    for name, value in (("targets", targets), ("weights", weights), ("mask", mask)):
        if value is not None:
            check_tensor(f"`{name}`", value)
    if targets is not None and function is None:
        checks.check_integers("targets", targets)
        targets = targets.long()
    if targets is not None and mask is None:
        mask = torch.ones(tuple(leading), dtype=torch.bool, device=targets.device)
    mask = None if mask is None else mask.bool()
    return checks.check_objective(source, leading, targets, weights, mask, *settings, function)


def tokens_or_frames(name: str, given: Tensor, token_axes: int) -> Tensor:
    check_tensor(f"`{name}`", given)
    return given if checks.are_frames(given, token_axes) else integers(name, given)


def integers(name: str, given: Tensor) -> Tensor:
    """`given` as int32 or int64, so that any class, length or padding fits."""
    checks.check_integers(name, given)
    return given if given.dtype == torch.int32 else given.long()
