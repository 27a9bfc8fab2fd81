"""What a plan needs to know of one node of a compiled graph."""

import functools
import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from slimskip.backends.torch import internals
from slimskip.backends.torch.compiled.sizes import Sizes, depends_on_data, is_symbol, is_tensor
from slimskip.backends.torch.ops import costs
from slimskip.backends.torch.ops.traits import BLANK, WRITTEN, Traits, argument, traits_of
from slimskip.backends.torch.replay import conditions

RANDOM = "it is random, and a compiled graph does not draw it again"
UNKNOWN_SIZE = "its size depends on the data"
STREAM = "it was made on another stream"
STRIDES = "it depends on strides, which the compiler may change"
CHOICE = "it is a choice, which another rounding could change"

# Besides the ops that torch calls pointwise, Inductor computes these inside their readers' loops.
_ELEMENTWISE = {
    *("convert_element_type", "clone", "iota", "full", "scalar_tensor", "copy", "flip", "rev"),
    *("embedding", "index", "_unsafe_index", "gather", "constant_pad_nd", "repeat"),
    *("slice_scatter", "select_scatter", "inductor_random", "inductor_lookup_seed"),
    "_low_memory_max_pool_offsets_to_indices",
}
# These write a buffer of their own, but compute their arguments in their own loops.
_LOOPS = {
    *("sum", "mean", "var", "var_mean", "amax", "amin", "any", "prod", "cat"),
    *("prepare_softmax_online", "_low_memory_max_pool_with_offsets", "avg_pool2d"),
}
# Inductor may write loops for these too, but their arguments are planned as buffers.
_SCATTERS = re.compile("scatter|index_put|index_add|index_copy|pool")
# `aot_eager` has no op that writes statistics: these return the new ones.
_FUNCTIONAL_NORMS = {"_native_batch_norm_legit_functional", "_batch_norm_with_update_functional"}

_traits_of = functools.cache(traits_of)


def traits(node: fx.Node) -> Traits | None:
    """None unless the node calls an op of torch's dispatcher."""
    is_op = node.op == "call_function" and callable(getattr(node.target, "name", None))
    return _traits_of(node.target) if is_op else None


def name_of(node: fx.Node) -> str:
    return found.name if (found := traits(node)) and not _is_foreign(node) else ""


def _is_foreign(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", "") not in ("aten", "prims")


def is_view(node: fx.Node) -> bool:
    """Whether it is a view of its first argument, which means the same whatever the strides."""
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    found = traits(node)
    is_plain = found is not None and found.is_view and not (found.writes or found.is_odd_view)
    return is_plain and "as_strided" not in name_of(node)


def is_elementwise(node: fx.Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    name = name_of(node)
    return bool(name) and is_tensor(node) and (is_pointwise or name in _ELEMENTWISE)


def is_loop(node: fx.Node) -> bool:
    """Whether Inductor writes the kernel itself, and so needs no argument in memory."""
    return is_elementwise(node) or name_of(node) in _LOOPS


def is_library_call(node: fx.Node) -> bool:
    """As a product or a convolution. No two loops with one between them are fused."""
    return traits(node) is not None and not (is_symbol(node) or is_view(node) or is_loop(node))


def may_be_fused(node: fx.Node) -> bool:
    return not is_library_call(node) or bool(_SCATTERS.search(name_of(node)))


def written_by(node: fx.Node) -> list[fx.Node]:
    found, written = traits(node), list[fx.Node]()
    for place in found.writes if found else ():
        fx.map_arg(argument(place, node.args, dict(node.kwargs)), written.append)
    return written


def results_of(node: fx.Node) -> list[fx.Node]:
    """The nodes that stand for its results: itself, or the items that are taken from it."""
    if not isinstance(node.meta.get("val"), tuple | list):
        return [node]
    items = (each for each in node.users if each.target is operator.getitem)
    return [result for item in items for result in results_of(item)]


def draws(node: fx.Node) -> bool:
    found = traits(node)
    return found is not None and conditions.draws(found, node.args, dict(node.kwargs))


def impurity(node: fx.Node) -> str | None:
    """Why running it again, from the same state of the generator, might give another result."""
    found = traits(node)
    if found is None or is_symbol(node) or "assert" in found.name:
        return None
    if _is_foreign(node):
        return found.obstacle
    if found.writes:
        return WRITTEN
    if (
        found.may_vary
        and not (args := _values(node.args))[0].is_cpu
        and conditions.may_vary(found, args)
    ):
        return None if "convolution" in found.name else f"`{found.name}` may round in another way"
    is_pure = found.is_foreign or found.obstacle is BLANK or found.name in _FUNCTIONAL_NORMS
    return None if is_pure else found.obstacle


def obstacle(node: fx.Node) -> str | None:
    """Why backward gets no copy of it."""
    if traits(node) is None and node.target is not operator.getitem:
        return "it is made by no op of torch's"
    if draws(node):
        return RANDOM
    if any(map(depends_on_data, (node, *node.all_input_nodes))):
        return UNKNOWN_SIZE
    if node.meta.get("custom", {}).get("stream"):
        return STREAM
    if "as_strided" in name_of(node):
        return STRIDES
    return CHOICE if _chooses(node) else impurity(node)


def _chooses(node: fx.Node) -> bool:
    """As a router's `topk` does. A copy may be fused otherwise, and so round otherwise."""
    made, read = _tensors([node]), _tensors(node.all_input_nodes)
    makes_indices = any(x.dtype in (torch.int32, torch.int64) for x in made)
    is_exempt = "scaled_dot_product" in name_of(node) or "pool" in name_of(node)
    return makes_indices and not is_exempt and any(x.is_floating_point() for x in read)


def _values(arguments: Any) -> Any:
    return fx.map_arg(arguments, lambda node: node.meta.get("val"))


def _tensors(nodes: Sequence[fx.Node]) -> list[Tensor]:
    return [
        each for each in internals.tree_leaves(_values(list(nodes))) if isinstance(each, Tensor)
    ]


def cost_of(node: fx.Node, reads: Sequence[fx.Node], sizes: Sizes) -> tuple[int, int, int]:
    """Of the kernel that ends in `node`: its time, its scratch, and what a budget adds to that."""
    found = traits(node) or Traits("", None)
    args, made = sizes.example(_values(node.args)), sizes.example(_tensors([node]))
    read = sizes.example(_tensors(reads if is_loop(node) else node.all_input_nodes))
    if any(each.layout != torch.strided for each in (*read, *made)):
        return 1, 0, 0
    if is_loop(node) or "backward" not in found.name:
        cost = costs.cost_of(found, args, read, made)
        if _is_foreign(node):
            return cost.time, cost.backward_scratch, cost.allowance
        if found.name == "convolution":
            return cost.time, cost.scratch, cost.allowance
        if may_be_fused(node) or not cost.allowance:
            return cost.time, cost.scratch, 0
        # An op may serve as its own backward, as `bilinear` does.
        return cost.time, cost.scratch, cost.allowance + cost.backward_scratch
    # The costs of an op are stated with its forward, whose arguments follow the gradient.
    name, args = found.name.partition("_backward")[0].removesuffix("_dense"), args[1:]
    if name == "convolution":
        args[2], made = None, read[:1]  # it has only the sizes of the bias
    cost = costs.cost_of(found._replace(name=name), args, read[1:], made)
    return cost.time, cost.backward_scratch, cost.allowance
