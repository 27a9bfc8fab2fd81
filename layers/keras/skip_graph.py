"""Any directed acyclic graph of blocks, joined by gated, adapted edges."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from slimskip.backends.algorithms.skips import Merge, run_graph
from slimskip.backends.protocols.skips import SkipOps
from slimskip.layers.checks import Mode, check_choice
from slimskip.layers.keras.dispatch import keras
from slimskip.layers.keras.skip_base import SkipLayer, channel_axis, is_shape
from slimskip.layers.keras.user_layers import describe_optional
from slimskip.layers.skip_options import ORDERS, EdgeKey, Order, Wiring, check_edge_gate
from slimskip.layers.skip_options import Edge as Edge
from slimskip.layers.skip_options import Node as Node


@keras.saving.register_keras_serializable(package="slimskip")
class SkipGraph(SkipLayer):
    """Runs `nodes`, each on the sum or the concatenation of its edges.

    Call it on a list or a dict of tensors, or on one tensor if it has one input. The call's
    `gates`, by (source, node), are used as they are, on any edges, in place of the graph's own.
    The weight `gate_logits` starts at 0 and has one entry for each of `gated_edges`.

    Args:
        inputs: names for the tensors of the call.
        outputs: the names to return; one gives a tensor, several give a list.
        nodes: a `Node` for each name.
        order: "declared" runs the earliest declared node that is ready. "memory" keeps few bytes
            alive. "auto" is "declared" in training and "memory" otherwise.
        axis: the axis that nodes concatenate along; by default the channels of Keras's data format.
        mode: "lean" keeps node outputs only. "fast" also keeps each block's input, and on torch
            what the block saves. "plain" uses ordinary ops.
    """

    def __init__(
        self,
        inputs: Sequence[str],
        outputs: Sequence[str],
        nodes: Mapping[str, Node],
        *,
        order: Order = "auto",
        axis: int | None = None,
        mode: Mode = "lean",
        **kwargs: Any,
    ) -> None:
        wiring = Wiring(inputs, outputs, nodes, keras.Layer)
        layers = [
            layer
            for node in nodes.values()
            for layer in (*(edge.adapter for edge in node.edges), node.block)
        ]
        super().__init__(layers, mode, **kwargs)
        self._wiring = wiring
        # In a namespace, Keras neither tracks nor saves this dict a second time.
        self._graph = SimpleNamespace(nodes=dict(nodes))
        self.order = check_choice("order", order, ORDERS)
        self.axis = channel_axis(axis)
        self.gate_logits = self._add_gate_logits(len(wiring.gated))

    @property
    def nodes(self) -> dict[str, Node]:
        return dict(self._graph.nodes)

    @property
    def gated_edges(self) -> list[EdgeKey]:
        """The (source, node) of each entry of `gate_logits`."""
        return list(self._wiring.gated)

    def gates(self) -> dict[EdgeKey, Any]:
        """The graph's own gates, by (source, node)."""
        if self.gate_logits is None:
            return {}
        gates = keras.ops.unstack(keras.ops.sigmoid(self.gate_logits))
        return dict(zip(self._wiring.gated, gates, strict=True))

    def _listed(self, inputs: Any, single: bool) -> list[Any]:
        names = self._wiring.plan.inputs
        if isinstance(inputs, Mapping):
            if set(inputs) != set(names):
                raise ValueError(
                    f"This SkipGraph takes the inputs {list(names)}. Received: {list(inputs)}"
                )
            return [inputs[name] for name in names]
        listed = [inputs] if single else list(inputs)
        self._wiring.check_input_count(len(listed))
        return listed

    def _merge(self, training: bool | None, name: str) -> Merge:
        node = self._graph.nodes[name]
        adapters = [describe_optional(edge.adapter, training) for edge in node.edges]
        return self._wiring.merge(
            name, describe_optional(node.block, training), adapters, self.axis
        )

    def _forward(
        self,
        training: bool | None,
        gated: Sequence[EdgeKey],
        ops: SkipOps,
        mode: str,
        values: list[Any],
        on_output: Callable[[str, Any], None] | None = None,
    ) -> list[Any]:
        plan = self._wiring.plan
        order = plan.declared_order if on_output else self._order(training)
        nodes = {name: self._merge(training, name) for name in order}
        inputs, gates = values[: len(plan.inputs)], values[len(plan.inputs) :]
        by_edge = dict(zip(gated, gates, strict=True))
        return run_graph(ops, mode, plan, order, nodes, inputs, by_edge, on_output)

    def _order(self, training: bool | None) -> tuple[str, ...]:
        return self._wiring.order(self.order, inference=not training, sized=True)

    def build(self, inputs_shape: Any) -> None:
        sizes = {}

        def measure(name: str, output: Any) -> None:
            sizes[name] = math.prod(size or 1 for size in output.shape[1:])

        shapes = self._listed(inputs_shape, is_shape(inputs_shape))
        self._trace(partial(self._forward, None, [], on_output=measure), shapes)
        self._wiring.learn(sizes)

    def compute_output_spec(self, inputs: Any, gates: Any = None, training: Any = None) -> Any:
        listed = self._listed(inputs, not isinstance(inputs, list | tuple))
        outputs = self._trace(partial(self._forward, None, []), listed)
        return _one_or_all([keras.KerasTensor(output.shape, output.dtype) for output in outputs])

    def compute_output_shape(self, inputs_shape: Any) -> Any:
        shapes = self._listed(inputs_shape, is_shape(inputs_shape))
        return _one_or_all([x.shape for x in self._trace(partial(self._forward, None, []), shapes)])

    def call(self, inputs: Any, gates: Any = None, training: bool | None = None) -> Any:
        listed = self._listed(inputs, not isinstance(inputs, list | tuple))
        by_edge = self.gates()
        for key, passed in self._wiring.passed_gates(gates).items():
            gate = self._as_gate(passed)
            check_edge_gate(gate.shape, key)
            by_edge[key] = keras.ops.reshape(gate, ())
        forward = partial(self._forward, training, list(by_edge))
        return _one_or_all(self._run(forward, [*listed, *by_edge.values()]))

    def summary(
        self, print_fn: Callable[[str], object] | None = print, training: bool = True
    ) -> str:
        """Print and return the order and the lifetimes. Sizes are values a sample, once built."""
        merge_of = partial(self._merge, training)
        text = self._wiring.summary(self._order(training), merge_of, self.mode != "plain", "Values")
        if print_fn is not None:
            print_fn(text)
        return text

    def get_config(self) -> dict[str, Any]:
        indices = self._indices()
        # A list, because the order of declaration matters and a JSON object has none.
        nodes = [
            {
                "node": name,
                "block": indices[id(node.block)],
                "merge": node.merge,
                "edges": [[e.source, indices[id(e.adapter)], e.gated] for e in node.edges],
            }
            for name, node in self._graph.nodes.items()
        ]
        return {
            **super().get_config(),
            "inputs": list(self._wiring.plan.inputs),
            "outputs": list(self._wiring.plan.outputs),
            "nodes": nodes,
            "order": self.order,
            "axis": self.axis,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SkipGraph":
        config = dict(config)
        parts = cls._restore_parts(config)
        nodes = {
            node["node"]: Node(
                parts[node["block"]],
                [Edge(source, parts[adapter], gated) for source, adapter, gated in node["edges"]],
                node["merge"],
            )
            for node in config.pop("nodes")
        }
        return cls(nodes=nodes, **config)


def _one_or_all(outputs: list[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else outputs
