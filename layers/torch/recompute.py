"""One block under a plan of its own."""

from typing import Any

from torch import nn

from slimskip.conversion.goals import check_goal
from slimskip.conversion.torch import classes
from slimskip.layers.checks import Mode, check_layer


class Recompute(nn.Module):
    """`layer`, with the same numbers in less memory. It takes any arguments and gives any result.

    The result is a second handle on `layer`, and an instance of its class. The two share their
    weights, keys, attributes, hooks and `training` flag, so no checkpoint changes.

    Args:
        mode: "lean" (least memory), "fast" (recomputes only what is nearly free) or "plain".
        max_bytes: instead of a mode, the most that the block's forward and backward may take,
            or "auto" for a share of the free memory.
        bitwise: only recompute, so that no sum is taken in another order than in plain code.
    """

    def __new__(
        cls,
        layer: nn.Module,
        mode: Mode = "lean",
        *,
        max_bytes: int | str | None = None,
        bitwise: bool = False,
    ) -> Any:
        check_layer("`layer`", layer, nn.Module, optional=False)
        return classes.planned(classes.twin(layer), check_goal(mode, max_bytes, bitwise), "block")
