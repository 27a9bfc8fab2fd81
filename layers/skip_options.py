"""How a skip graph is described, and the argument checks that both front ends share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from slimskip.backends.algorithms import skip_fold
from slimskip.backends.algorithms.skip_plan import Plan, edge_label
from slimskip.backends.algorithms.skips import Branch, Merge
from slimskip.backends.protocols.skips import UserLayer
from slimskip.layers.checks import check_choice, check_flag, check_layer

Gate = Literal["sigmoid", "softmax"] | None
Connect = Literal["dense", "chain"]
Order = Literal["auto", "declared", "memory"]
EdgeKey = tuple[str, str]

GATES: tuple[Gate, ...] = ("sigmoid", "softmax", None)
CONNECTS: tuple[Connect, ...] = ("dense", "chain")
ORDERS: tuple[Order, ...] = ("auto", "declared", "memory")


@dataclass(frozen=True)
class Edge:
    """One input of a node: `adapter(source)`, times the sigmoid of a learned logit if `gated`."""

    source: str
    adapter: Any = None
    gated: bool = False

    def __post_init__(self) -> None:
        check_name(self.source)
        check_flag("gated", self.gated)


@dataclass(frozen=True)
class Node:
    """`block` of the sum or the concatenation of `edges`. A block of None only merges."""

    block: Any
    edges: Sequence[Edge]
    merge: Literal["sum", "concat"] = "sum"

    def __post_init__(self) -> None:
        check_choice("merge", self.merge, ("sum", "concat"))
        edges = tuple(self.edges) if isinstance(self.edges, Iterable) else None
        if edges is None or not all(isinstance(edge, Edge) for edge in edges):
            raise TypeError(f"`edges` must be a list of Edge. Received: edges={self.edges!r}")
        object.__setattr__(self, "edges", edges)


def check_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"The name of a node or an input must be a string. Received: {name!r}")
    if not name or "." in name or "->" in name:
        raise ValueError(
            f"A node's or input's name cannot be empty or hold '.' or '->'. Received: {name!r}"
        )
    return name


def check_layers(name: str, layers: Any, kind: type, optional: bool) -> list[Any]:
    if not isinstance(layers, Iterable) or isinstance(layers, str | Mapping):
        raise TypeError(f"`{name}` must be a list of layers. Received: {name}={layers!r}")
    listed = list(layers)
    if not listed:
        raise ValueError(f"`{name}` must hold at least one layer. Received: {name}=[]")
    for index, layer in enumerate(listed):
        check_layer(f"`{name}[{index}]`", layer, kind, optional)
    return listed


def check_sum_inputs(count: int, branches: int) -> None:
    if count not in (1, branches):
        raise ValueError(
            f"SkipSum takes one tensor, or a list with one for each of its {branches} branches. "
            f"Received: {count} tensors"
        )


def check_sum_gates(shape: Sequence[object], branches: int) -> None:
    if tuple(shape) != (branches,):
        raise ValueError(
            f"`gates` must hold one number for each branch, in shape ({branches},). "
            f"Received: shape {tuple(shape)}"
        )


def check_edge_gate(shape: Sequence[object], key: EdgeKey) -> None:
    if any(size != 1 for size in shape):
        raise ValueError(
            f"The gate of {edge_label(*key)} must be one number. Received: shape {tuple(shape)}"
        )


class Wiring:
    """A graph without its layers, and what its last call has shown about sizes."""

    def __init__(self, inputs: Any, outputs: Any, nodes: Any, kind: type) -> None:
        if not isinstance(nodes, Mapping) or not nodes:
            raise TypeError(f"`nodes` must be a dict of at least one Node. Received: {nodes!r}")
        for name, node in nodes.items():
            check_name(name)
            if not isinstance(node, Node):
                raise TypeError(f"Node {name!r} must be a Node. Received: {node!r}")
            check_layer(f"The block of node {name!r}", node.block, kind)
            for edge in node.edges:
                check_layer(f"The adapter of {edge_label(edge.source, name)}", edge.adapter, kind)
        sources = {name: [edge.source for edge in node.edges] for name, node in nodes.items()}
        self.plan = Plan(_names("inputs", inputs), _names("outputs", outputs), sources)
        self.merges = {name: node.merge for name, node in nodes.items()}
        self.gated = [
            (edge.source, name) for name, node in nodes.items() for edge in node.edges if edge.gated
        ]
        self.widths: dict[str, list[int | None]] = {
            name: [None] * len(sources[name]) for name in nodes if self.merges[name] == "concat"
        }
        self.sizes: dict[str, int] | None = None
        self._structural_order = self._sized_order = self.plan.memory_order()

    def learn(self, sizes: dict[str, int]) -> None:
        if sizes != self.sizes:
            self.sizes, self._sized_order = sizes, self.plan.memory_order(sizes)

    def order(self, choice: object, inference: bool, sized: bool) -> tuple[str, ...]:
        """`sized`: whether the order may depend on the sizes that have been learnt."""
        choice = check_choice("order", choice, ORDERS)
        if choice == "declared" or (choice == "auto" and not inference):
            return self.plan.declared_order
        return self._sized_order if sized else self._structural_order

    def merge(
        self, name: str, block: UserLayer | None, adapters: Sequence[UserLayer | None], axis: int
    ) -> Merge:
        branches = [
            Branch(source, edge_label(source, name), adapter)
            for source, adapter in zip(self.plan.sources[name], adapters, strict=True)
        ]
        if self.merges[name] == "sum":
            return Merge(f"node {name!r}", branches, block)
        return Merge(f"node {name!r}", branches, block, axis, self.widths[name])

    def check_input_count(self, count: int) -> None:
        if count != len(self.plan.inputs):
            raise ValueError(
                f"This SkipGraph takes the inputs {list(self.plan.inputs)}. "
                f"Received: {count} tensors"
            )

    def passed_gates(self, gates: Any) -> dict[EdgeKey, Any]:
        """Keys are (source, node), or "source->node", which survives JSON."""
        if gates is None:
            return {}
        if not isinstance(gates, Mapping):
            raise TypeError(
                f"`gates` must be a dict keyed by (source, node). Received: {type(gates).__name__}"
            )
        passed = {}
        for key, gate in gates.items():
            pair = tuple(key.split("->")) if isinstance(key, str) else key
            is_pair = isinstance(pair, tuple) and len(pair) == 2
            if not is_pair or pair[0] not in self.plan.sources.get(pair[1], ()):
                raise ValueError(
                    f"A key of `gates` must be the (source, node) of an edge. Received: {key!r}"
                )
            passed[pair[0], pair[1]] = gate
        return passed

    def summary(
        self, order: Sequence[str], merge_of: Callable[[str], Merge], folding: bool, measure: str
    ) -> str:
        freed, gated = zip(order, self.plan.freed(order), strict=True), set(self.gated)
        last_readers = {name: node for node, dying in freed for name in dying}
        alive = self.plan.alive(order, self.sizes) if self.sizes else None
        rows = [["Step", "Node", "Merge", "Last reader", measure, "Alive", "Edges"]]
        for step, name in enumerate(order):
            edges = []
            for branch in merge_of(name).branches:
                fold = branch.adapter.fold if branch.adapter and folding else None
                path = "folded" if fold and skip_fold.pays_off(fold) else "general"
                notes = [path] * bool(branch.adapter) + ["gated"] * ((branch.source, name) in gated)
                edges.append(f"{branch.source} ({', '.join(notes)})" if notes else branch.source)
            reader = last_readers.get(name, "(output)")
            sizes = [f"{self.sizes[name]:,}", f"{alive[step]:,}"] if self.sizes and alive else "??"
            reader = "(none)" if reader == name else reader
            rows.append(
                [str(step), name, self.merges[name], reader, *sizes, ", ".join(map(str, edges))]
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _names(argument: str, names: Any) -> list[str]:
    if isinstance(names, str) or not isinstance(names, Sequence) or not names:
        raise TypeError(
            f"`{argument}` must be a list of at least one name. Received: {argument}={names!r}"
        )
    return [check_name(name) for name in names]
