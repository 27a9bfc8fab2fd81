"""The arguments of a layer that `torch.fx` traces as the whole model.

They are all placeholders then, also those that stand for a list or for None.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx


def is_placeholder(value: object) -> bool:
    return isinstance(value, fx.Proxy) and value.node.op == "placeholder"


def forget(placeholder: Any) -> None:
    placeholder.node.graph.erase_node(placeholder.node)


def when_run(function: Callable[..., Any], placeholder: Any, *others: Any) -> Any:
    """Put one call of `function` in the graph. Saved graphs name it, so it must stay."""
    return placeholder.tracer.create_proxy("call_function", function, (placeholder, *others), {})


def one_or_each(inputs: Any, index: int) -> Any:
    return inputs if isinstance(inputs, Tensor) else inputs[index if len(inputs) > 1 else 0]


def gate_or(gates: Any, index: int, own: Any) -> Any:
    return own if gates is None else gates[index]
