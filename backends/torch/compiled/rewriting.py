"""Making the two graphs of a compiled step follow an order of kernels."""

import operator
from typing import Any

import torch
from torch import fx

from slimskip.backends.torch.compiled import internals, nodes
from slimskip.backends.torch.compiled.kernels import Kernel, returned
from slimskip.backends.torch.compiled.planning import Order
from slimskip.backends.torch.compiled.sizes import is_symbol, is_tensor


def rewrite(order: Order, forward: fx.GraphModule, backward: fx.GraphModule) -> fx.GraphModule:
    """Change what `forward` saves, and return the backward pass that goes with that."""
    rewriter = _Rewriter(order)
    for kernel in order.backward:
        rewriter.run(kernel)
    graph = rewriter.finish()
    for each in (forward.graph, graph):
        each.eliminate_dead_code()
        each.lint()
    forward.recompile()
    constants = {
        name: operator.attrgetter(name)(module)
        for module in (forward, backward)
        for name in (node.target for node in module.graph.find_nodes(op="get_attr"))
    }
    result = fx.GraphModule(constants, graph)
    result.meta.update(backward.meta)
    return result


class _Rewriter:
    """Writes a new backward graph.

    torch wants it to take sizes, then tensors, then all else. Forward returns the sizes last.
    """

    def __init__(self, order: Order) -> None:
        self._order, self._step, self._graph = order, order.step, fx.Graph()
        self._forward, self._backward = order.step.graphs
        self._latest: dict[fx.Node, fx.Node] = {}  # what stands for a value now
        self._inputs: dict[fx.Node, fx.Node] = {}  # by the node of forward that provides each
        self._scratch: dict[fx.Node, fx.Node] = {}  # the views and expressions of one kernel
        for given in self._backward.find_nodes(op="placeholder"):
            if given not in self._step.saved:
                self._latest[given] = self._graph.node_copy(given)
            elif not is_tensor(given):
                self._latest[given] = self._input(self._step.saved[given])

    def _input(self, node: fx.Node) -> fx.Node:
        if node not in self._inputs:
            with self._graph.inserting_after():
                self._inputs[node] = self._graph.placeholder(node.name)
            self._inputs[node].target = self._inputs[node].name  # which the graph has made unique
            self._inputs[node].meta = node.meta.copy()
        return self._inputs[node]

    def run(self, kernel: Kernel) -> None:
        self._scratch.clear()
        is_replay = kernel.node.graph is self._forward
        copy = self._copy(kernel.node, is_replay)
        if kernel.node in self._step.early_sums:
            copy = self._graph.call_function(internals.buffer_writing_op(), (copy,))
            copy.meta["val"] = kernel.node.meta["val"].clone()
        self._define(kernel.node, copy)

    def _define(self, node: fx.Node, copy: fx.Node) -> None:
        self._latest[node] = copy
        for item in node.users if not is_tensor(node) else ():
            if item.target is operator.getitem and item.args[0] is node:
                self._define(item, self._graph.node_copy(item, lambda x: self._get(x, False)))

    def _copy(self, node: fx.Node, is_replay: bool) -> fx.Node:
        return self._graph.node_copy(node, lambda each: self._get(each, is_replay))

    def _get(self, node: fx.Node, is_replay: bool) -> fx.Node:
        if node not in self._latest:
            node = self._step.saved.get(node, node)
        if is_replay:
            node = self._order.copies.get(node, node)
        if node in self._latest:
            return self._latest[node]
        is_formula = is_symbol(node) and node.op == "call_function" and nodes.traits(node) is None
        if not (
            is_formula
            or node.op == "get_attr"
            or nodes.is_view(node)
            or self._step.is_inlined(node)
        ):
            return self._input(node)
        if node not in self._scratch:
            self._scratch[node] = self._copy(node, is_replay)
        return self._scratch[node]

    def finish(self) -> fx.Graph:
        self._scratch.clear()
        output = self._copy(self._backward.output_node(), False)
        output.meta = self._backward.output_node().meta.copy()
        # A tensor's sizes are formulas of those that forward was given.
        given = filter(is_symbol, self._forward.find_nodes(op="placeholder"))
        for node in given:
            if isinstance(node.meta["val"], torch.SymInt):
                self._input(node)
        symbols = sorted(filter(is_symbol, self._inputs), key=lambda x: x.op != "placeholder")
        others = sorted((x for x in self._inputs if not is_symbol(x)), key=_rank)
        for node in reversed([*symbols, *others]):
            if (first := next(iter(self._graph.nodes))) is not self._inputs[node]:
                first.prepend(self._inputs[node])
        self._save([*map(self._private, others), *symbols])
        return self._graph

    def _private(self, node: fx.Node) -> fx.Node:
        """A result that only a replay reads is copied, since the caller may edit it."""
        if node not in self._step.unsaved_results:
            return node
        with self._forward.inserting_before(self._forward.output_node()):
            copy = self._forward.call_function(torch.ops.aten.clone.default, (node,))
        copy.meta["val"] = node.meta["val"].clone()
        return copy

    def _save(self, saved: list[fx.Node]) -> None:
        output, count = self._forward.output_node(), self._step.count
        output.args = ((*returned(self._forward)[:count], *saved),)
        for key in ("desc", "output_stack_traces"):
            described: Any = output.meta.get(key)
            if described is not None:
                output.meta[key] = [*described[:count], *[None] * len(saved)]


def _rank(node: fx.Node) -> int:
    """Tensors whose versions autograd checks come first, then other tensors, then objects."""
    return bool(node.meta.get("saved_tensor_with_no_vc_check")) if is_tensor(node) else 2
