"""What the torch cases share: a training step, and the stock remedies."""

import functools
from collections.abc import Callable, Container
from typing import Any

from benchmarks.harness import Step


def step_of(model: Any, loss: Callable[[], Any]) -> Step:
    """Forward and backward. The weights' gradients are made anew, and so count in the peak."""

    def step() -> None:
        loss().backward()
        model.zero_grad()

    return step


def checkpoint_blocks(model: Any, classes: Container[str]) -> None:
    from torch.utils.checkpoint import checkpoint

    for block in model.modules():
        if type(block).__name__ in classes:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


def chunked_loss(head: Any, features: Any, targets: Any, smoothing: float = 0.0) -> Any:
    """torch's own, which saves nothing without `options`."""
    from torch import nn

    return nn.functional.linear_cross_entropy(
        features.flatten(0, -2),
        head.weight,
        targets.flatten(),
        linear_bias=head.bias,
        label_smoothing=smoothing,
        options=nn.LinearCrossEntropyOptions(),
    )
