"""Ending a traced graph before a language model's head.

Compiled code would make the logits whole. Under a tape they are deferred, and the loss takes them
a chunk at a time. So the head and all that follows it run uncompiled, as after a graph break.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from slimskip.backends.algorithms.rows import choice
from slimskip.backends.torch.compiled import internals
from slimskip.backends.torch.compiled.sizes import SYMBOLS, Sizes

_PRODUCTS = ("linear", "matmul", "mm", "addmm")
# After these the graph has more to do than to score the logits, and is better left compiled.
_LAYERS = (*_PRODUCTS, "conv1d", "conv2d", "conv3d", "scaled_dot_product_attention")


def split_at_head(module: fx.GraphModule) -> Callable[..., Any] | None:
    """If the graph has a head, make it return what the rest reads, and return the rest.

    The rest takes the graph's inputs and then its new results.
    """
    calls = [node for node in module.graph.nodes if node.op.startswith("call")]
    start = None
    for at, node in reversed(list(enumerate(calls))):
        if _is_head(node):
            start = at
        elif _name(node) in _LAYERS and start is not None:
            break
    if start is None or any(_name(x) in _LAYERS and not _is_head(x) for x in calls[start:]):
        return None
    before, after = calls[:start], [*calls[start:], module.graph.output_node()]
    later = set(after)
    crossing = [node for node in before if not later.isdisjoint(node.users)]
    autocasts = [node for node in crossing if node.target is internals.enter_autocast.get()]
    passed = [node for node in crossing if node not in autocasts]
    if not all(isinstance(_value(node), (Tensor, *SYMBOLS)) for node in passed):
        return None

    rest, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in (*module.graph.find_nodes(op="placeholder"), *passed):
        copies[node] = rest.placeholder(node.name)
    switches = [node for node in before if node.target is internals.set_grad_enabled.get()]
    for node in (*module.graph.find_nodes(op="get_attr"), *switches[-1:], *autocasts, *after):
        copies[node] = rest.node_copy(node, copies.__getitem__)
    tail = fx.GraphModule(module, rest)

    for node in reversed(after):
        module.graph.erase_node(node)
    for node in reversed(autocasts):
        module.graph.call_function(internals.exit_autocast.get(), (node,))
    module.graph.output(tuple(passed))
    module.recompile()
    return tail.forward


def _name(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def _value(node: object) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def _is_head(node: fx.Node) -> bool:
    if _name(node) not in _PRODUCTS or len(node.args) < 2:
        return False
    left, weight = map(_value, node.args[_name(node) == "addmm" :][:2])
    result, sizes = _value(node), Sizes()
    if not all(isinstance(each, torch.Tensor) for each in (left, weight, result)):
        return False
    if weight.ndim != 2 or result.ndim < 2:
        return False
    is_wide = choice.is_head(sizes.number(left.shape[-1]), sizes.number(result.shape[-1]))
    return is_wide and sizes.bytes_of(result) >= choice.LEAST_BYTES
