"""A compiled step as two lists of kernels.

A value is a node that owns memory. A view owns none. Neither does an elementwise op that Inductor
computes inside its readers' loops, so such a node counts as a part of each kernel that reads it.
"""

import itertools
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import fx

from slimskip.backends.torch.compiled import internals, nodes
from slimskip.backends.torch.compiled.sizes import Sizes, depends_on_data, is_symbol, is_tensor

CHANGED = "it is made from an input that the graph changes"

# Inductor writes a buffer for an expression that is longer than this, or that reads more tensors.
_MOST_OPS, _MOST_READS = 30, 8


class Kernel(NamedTuple):
    """`reads` has the graph's inputs too. `obstacle` says why backward cannot run it again.

    Only a budget counts the last two. `allowance` is more scratch. `shared` are the expressions
    that it has in common with other layers, for which Inductor may write a buffer after all.
    """

    node: fx.Node
    reads: tuple[fx.Node, ...]
    makes: tuple[fx.Node, ...]
    cost: int
    scratch: int
    obstacle: str | None
    device: Hashable
    allowance: int = 0
    shared: tuple[fx.Node, ...] = ()


class _Expression(NamedTuple):
    reads: tuple[fx.Node, ...]
    length: int = 0
    obstacle: str | None = None
    shared: tuple[fx.Node, ...] = ()
    loads: frozenset[fx.Node] = frozenset()  # the views through which it reads


class Step:
    """The graphs as torch has split them. Forward returns `count` results, then what it saves.

    Attributes:
        saved: for each input of backward that forward provides, the node of forward.
        written: the inputs of forward that change during the step.
        results, gradients: the values that the two graphs return.
        permuted_gradients: those that autograd may copy to the layout of their tensor.
        relaid: the inputs of which Inductor keeps a copy in another layout.
        tangents: the gradients that backward is given.
        early_sums: nodes of backward that Inductor would inline, and must not.
    """

    def __init__(self, forward: fx.Graph, backward: fx.Graph, count: int, fuses: bool) -> None:
        self.graphs, self.count, self.fuses, self.sizes = (forward, backward), count, fuses, Sizes()
        outputs, given = returned(forward), backward.find_nodes(op="placeholder")
        # Backward takes the sizes first, although forward returns them last.
        saved = sorted(outputs[count:], key=lambda node: not is_symbol(node))
        self.saved = dict(zip(given, saved, strict=False))
        self.tangents = [each for each in given[len(saved) :] if is_tensor(each)]
        writes = (
            x for graph in self.graphs for node in graph.nodes for x in nodes.written_by(node)
        )
        self.written = {*map(self.owner, writes), *internals.inputs_written_later(forward)}
        self._expressions: dict[fx.Node, _Expression] = {}
        self.early_sums: set[fx.Node] = set()
        both = [*forward.nodes, *backward.nodes]
        counts = itertools.accumulate(map(nodes.is_library_call, both))
        self._library_calls_until = dict(zip(both, counts, strict=True))
        self.forward, self.backward = (list(self._kernels(graph)) for graph in self.graphs)
        self.has_unknown_sizes = any(map(depends_on_data, filter(is_tensor, forward.nodes)))
        self.relaid = self._relaid_inputs()
        self.results = self._values(outputs[:count])
        self.saved_values = set(map(self.owner, saved))
        made = (each for each in self.results if each.op == "call_function")
        self.unsaved_results = set(made) - self.saved_values
        self.gradients = self._values(returned(backward))
        self.permuted_gradients = list(filter(self._is_permuted, returned(backward)))

    def owner(self, node: fx.Node) -> fx.Node:
        """The node of which it is a view, or else itself."""
        while nodes.is_view(node := self.saved.get(node, node)):
            node = node.all_input_nodes[0]
        return node

    def _relaid_inputs(self) -> set[fx.Node]:
        """Inductor copies a convolution's arguments to channels last, and saves those copies."""
        convolutions = (x.node for x in self.forward if nodes.name_of(x.node) == "convolution")
        given = {self.owner(x) for node in convolutions for x in node.all_input_nodes[:2]}
        images = (x for x in given if x.op == "placeholder" and x.meta["val"].ndim == 4)
        return {
            x for x in images if self.fuses and self.sizes.example(x.meta["val"]).stride(1) != 1
        }

    def is_inlined(self, node: fx.Node) -> bool:
        return node in self._expressions

    def _is_permuted(self, output: object) -> bool:
        if not isinstance(output, fx.Node) or not is_tensor(output):
            return False
        tensor = self.sizes.example(output.meta["val"])
        return tensor.layout == torch.strided and not tensor.is_contiguous()

    def _values(self, outputs: Sequence[object]) -> list[fx.Node]:
        return list({self.owner(each): None for each in outputs if isinstance(each, fx.Node)})

    def _kernels(self, graph: fx.Graph) -> Iterator[Kernel]:
        for node in graph.nodes:
            if node.op != "call_function" or node.target is operator.getitem or nodes.is_view(node):
                continue
            if is_symbol(node) and graph is self.graphs[0]:
                continue
            expression = self._expression(node)
            if self._inlines(node, expression):
                if not self._would_hold_terms(node, expression):
                    if self._may_be_written(node, expression):
                        expression = expression._replace(shared=(node,))
                    self._expressions[node] = expression
                    continue
                self.early_sums.add(node)
            is_write = bool(nodes.written_by(node))
            makes = () if is_write else tuple(filter(is_tensor, nodes.results_of(node)))
            cost, scratch, allowance = nodes.cost_of(node, expression.reads, self.sizes)
            device = next((each.meta["val"].device for each in (*makes, *expression.reads)), None)
            reads, _, obstacle, shared, _ = expression
            yield Kernel(node, reads, makes, cost, scratch, obstacle, device, allowance, shared)

    def _expression(self, node: fx.Node) -> _Expression:
        parts = []
        for given in node.all_input_nodes:
            each = given
            while nodes.is_view(each := self.saved.get(each, each)):
                parts.append(_Expression((), 0, nodes.obstacle(each)))
                each = each.all_input_nodes[0]
            load = _Expression((each,), loads=frozenset([given])) if is_tensor(each) else None
            parts.append(self._expressions.get(each) or load or _Expression(()))
        reads = tuple({read: None for part in parts for read in part.reads})
        obstacles = filter(None, (nodes.obstacle(node), *(part.obstacle for part in parts)))
        shared = tuple({each: None for part in parts for each in part.shared})
        length = 1 + sum(part.length for part in parts)
        loads = frozenset(each for part in parts for each in part.loads)
        return _Expression(reads, length, next(obstacles, None), shared, loads)

    def _may_be_written(self, node: fx.Node, expression: _Expression) -> bool:
        """Inductor may do so if its readers are in several layers, or would each load much."""
        readers = set(_readers(node))
        layers = {self._library_calls_until[each] for each in readers}
        is_costly = len(readers) > 1 and len(expression.loads) > 1
        return (len(layers) > 1 or is_costly) and nodes.name_of(node) != "full"

    def _inlines(self, node: fx.Node, expression: _Expression) -> bool:
        if not (self.fuses and nodes.is_elementwise(node)) or nodes.written_by(node):
            return False
        readers = set(_readers(node))
        most_reads = _MOST_READS if len(readers) == 1 else 1
        is_small = expression.length <= _MOST_OPS and len(expression.reads) <= most_reads
        is_steady = self.written.isdisjoint(expression.reads)
        return bool(readers) and is_small and is_steady and all(map(nodes.is_loop, readers))

    def _would_hold_terms(self, node: fx.Node, expression: _Expression) -> bool:
        """Whether gradients of over twice its size would wait for a reader in another layer.

        A skip's gradient has a term from each layer that reads it, often a slice of a wide tensor.
        """
        calls, backward = self._library_calls_until, self.graphs[1]
        if node.graph is not backward or all(calls[x] == calls[node] for x in _readers(node)):
            return False
        terms = (x for x in expression.reads if x.graph is backward and x.op == "call_function")
        held = sum(self.sizes.bytes_of(each.meta["val"]) for each in terms)
        return held > 2 * self.sizes.bytes_of(node.meta["val"])

    def copy_input(self, node: fx.Node) -> fx.Node | None:
        """A copy that forward makes before all else. None if it would have other strides."""
        example = self.sizes.example(node.meta["val"])
        if (
            example.layout != torch.strided
            or torch.empty_like(example).stride() != example.stride()
        ):
            return None
        graph = self.graphs[0]
        with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):
            copy = graph.call_function(torch.ops.aten.clone.default, (node,))
        copy.meta["val"] = node.meta["val"].clone()
        return copy


def returned(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _readers(user) if nodes.is_view(user) else [user]
