"""Running the `forward` of an autograd function again, outside autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from slimskip.backends.torch.ops.costs import OpCost
from slimskip.backends.torch.replay.values import results_of


class _Context:
    """Stands in for `ctx` in a replay, which wants only the tensors that `forward` saves."""

    def __init__(self, needs_input_grad: Sequence[bool]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved: list[Tensor] = []

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved = [tensor for tensor in tensors if tensor is not None]

    def mark_dirty(self, *_: object) -> None: ...

    mark_non_differentiable = set_materialize_grads = save_for_forward = mark_dirty


class Again:
    """Gives the function's results, and then the tensors that it saves."""

    def __init__(
        self, function: Any, args: Sequence[Any], cost: OpCost | None, takes_context: bool = True
    ) -> None:
        self.function, self.cost, self._takes_context = function, cost, takes_context
        self.needs_input_grad = [isinstance(x, Tensor) and x.requires_grad for x in args]

    def __call__(self, *args: Any, **kwargs: Any) -> list[Any]:
        context = _Context(self.needs_input_grad)
        given = [context] * self._takes_context + list(
            map(_as_at_first, args, self.needs_input_grad)
        )
        with torch.no_grad():
            return [*results_of(self.function.forward(*given, **kwargs)), *context.saved]


def _as_at_first(argument: Any, needs_gradient: bool) -> Any:
    if needs_gradient:  # `forward` may ask, and save less otherwise
        return argument.detach().requires_grad_()
    # A list that `forward` fills must not stay on the tape.
    return argument.copy() if type(argument) is list else argument
