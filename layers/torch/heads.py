"""What `LinearCrossEntropy` and `Decoder` make of a torch head and of their loss's arguments."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from slimskip.backends.algorithms.loss import python_state, row_check
from slimskip.backends.algorithms.loss.cross_entropy import Head
from slimskip.backends.algorithms.loss.row_check import Obstacle, Rehearsed
from slimskip.backends.algorithms.loss.scoring import Objective, Projection
from slimskip.backends.frameworks import dtype_name
from slimskip.backends.torch.decoder.ops import can_read_weights
from slimskip.backends.torch.loss.rehearsal import can_rehearse, functions_of, rehearsal
from slimskip.layers import decoder_checks as checks
from slimskip.layers.torch.skip_sum import check_tensor

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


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
    return checks.takes_chunks(f"`{type(head).__name__}`", _obstacle(head, features))


def check_steps_apart(head: nn.Module, features: Tensor) -> None:
    checks.check_steps_apart(f"`{type(head).__name__}`", _obstacle(head, features), features.ndim)


def _obstacle(head: nn.Module, features: Tensor) -> Obstacle | None:
    # These need no rehearsal, in which a synchronised one would wait for the other processes.
    norms = (each for each in head.modules() if isinstance(each, _BATCH_NORMS))
    if any(norm.training or norm.running_mean is None for norm in norms):
        return Obstacle.BATCH_NORM
    if not can_rehearse(features):
        return None

    def rehearse(given: Sequence[np.ndarray], as_in_inference: bool) -> Rehearsed:
        call = partial(_call_in_eval_mode, head) if as_in_inference else head
        with rehearsal(head, features) as has_changed:
            samples = []
            for values in given:
                outputs = call(torch.from_numpy(values.copy()).to(features))
                samples.append(row_check.sample(outputs).cpu().double().numpy().copy())
            return Rehearsed(samples, dtype_name(outputs), has_changed())

    settings = python_state.settings(head.modules(), functions_of(head))
    return row_check.obstacle_of(head, settings, rehearse, features, features.ndim)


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
