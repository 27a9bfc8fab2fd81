"""Any directed acyclic graph of blocks, joined by gated, adapted edges."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from slimskip.backends.algorithms.skips import Merge, run_graph
from slimskip.backends.algorithms.step_checks import as_integer
from slimskip.backends.protocols.skips import SkipOps
from slimskip.backends.torch.internals import children
from slimskip.backends.torch.skips.ops import run_pass
from slimskip.layers.checks import Mode, check_choice, check_mode
from slimskip.layers.skip_options import ORDERS, EdgeKey, Order, Wiring, check_edge_gate
from slimskip.layers.skip_options import Edge as Edge
from slimskip.layers.skip_options import Node as Node
from slimskip.layers.torch.fx_arguments import forget, is_placeholder
from slimskip.layers.torch.skip_sum import as_gate, check_tensors
from slimskip.layers.torch.user_layers import describe_optional, guess_width


class SkipGraph(nn.Module):
    """Runs `nodes`, each on the sum or the concatenation of its edges.

    The modules are `blocks.<node>` and `adapters.<node>.<source>`. The parameter `gate_logits`
    starts at 0 and has one entry for each of `gated_edges`.

    Args:
        inputs: names for the arguments of the call.
        outputs: the names to return; one gives a tensor, several give a tuple.
        nodes: a `Node` for each name.
        order: "declared" runs the earliest declared node that is ready. "memory" keeps few bytes
            alive, and changes which dropout gets which mask. "auto" is "memory" in inference
            (eval mode without gradients) and "declared" otherwise.
        axis: the axis that nodes concatenate along.
        mode: "lean" keeps node outputs only. "fast" also keeps what the blocks save. "plain" uses
            ordinary ops.
    """

    gate_logits: nn.Parameter | None

    def __init__(
        self,
        inputs: Sequence[str],
        outputs: Sequence[str],
        nodes: Mapping[str, Node],
        *,
        order: Order = "auto",
        axis: int = 1,
        mode: Mode = "lean",
    ) -> None:
        super().__init__()
        self._wiring = Wiring(inputs, outputs, nodes, nn.Module)
        self.order = check_choice("order", order, ORDERS)
        self.axis = as_integer("axis", axis)
        self.mode = check_mode(mode)
        self.blocks = _Named({name: node.block for name, node in nodes.items()})
        self.adapters = _Named(
            {
                name: _Named({edge.source: edge.adapter for edge in node.edges})
                for name, node in nodes.items()
            }
        )
        gated = len(self._wiring.gated)
        self.register_parameter("gate_logits", nn.Parameter(torch.zeros(gated)) if gated else None)
        for name, widths in self._wiring.widths.items():
            widths[:] = [
                guess_width(edge.adapter or children(self.blocks).get(edge.source))
                for edge in nodes[name].edges
            ]

    def reset_parameters(self) -> None:
        if self.gate_logits is not None:
            nn.init.zeros_(self.gate_logits)

    @property
    def nodes(self) -> dict[str, Node]:
        wiring = self._wiring

        def edge(source: str, name: str) -> Edge:
            adapter = children(self.adapters[name]).get(source)
            return Edge(source, adapter, (source, name) in wiring.gated)

        return {
            name: Node(
                children(self.blocks).get(name),
                [edge(source, name) for source in sources],
                wiring.merges[name],
            )
            for name, sources in wiring.plan.sources.items()
        }

    @property
    def gated_edges(self) -> list[EdgeKey]:
        """The (source, node) of each entry of `gate_logits`."""
        return list(self._wiring.gated)

    def gates(self) -> dict[EdgeKey, Tensor]:
        """The graph's own gates, by (source, node)."""
        if self.gate_logits is None:
            return {}
        gates = self.gate_logits.sigmoid().unbind()
        return {key: gates[index] for index, key in enumerate(self._wiring.gated)}

    def forward(
        self, *inputs: Tensor, gates: Mapping[EdgeKey, Tensor | float] | None = None
    ) -> Tensor | tuple[Tensor, ...]:
        """`gates` are used as they are, on any edges, in place of the graph's own."""
        wiring, edge_gates = self._wiring, self.gates()
        if is_placeholder(inputs):
            inputs = tuple(inputs[at] for at in range(len(wiring.plan.inputs)))
            forget(gates)  # or fx would list `gates` before the inputs
            gates = None
        check_tensors("SkipGraph", inputs)
        wiring.check_input_count(len(inputs))
        for key, passed in wiring.passed_gates(gates).items():
            gate = as_gate(passed)
            check_edge_gate(gate.shape, key)
            edge_gates[key] = gate.reshape(())

        def forward(ops: SkipOps, mode: str) -> list[Tensor]:
            sizes: dict[str, int] = {}

            def measure(name: str, output: Tensor) -> None:
                sizes[name] = output.numel() * output.element_size()

            concrete = ops.shape(inputs[0]) is not None and not torch.compiler.is_compiling()
            order = self._order(not torch.is_grad_enabled() and self._in_eval())
            nodes = {name: self._merge(mode, name) for name in order}
            outputs = run_graph(
                ops,
                mode,
                wiring.plan,
                order,
                nodes,
                inputs,
                edge_gates,
                measure if concrete else None,
            )
            if concrete:
                wiring.learn(sizes)
            return outputs

        outputs = run_pass(forward, check_mode(self.mode))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def summary(self, print_fn: Callable[[str], object] | None = print) -> str:
        """Print and return the order for the current train or eval mode, and the lifetimes.

        Sizes are those of the last call.
        """
        order = self._order(self._in_eval())
        text = self._wiring.summary(
            order, partial(self._merge, self.mode), self.mode != "plain", "Bytes"
        )
        if print_fn is not None:
            print_fn(text)
        return text

    def _in_eval(self) -> bool:
        return not any(module.training for module in self.modules())

    def _order(self, inference: bool) -> tuple[str, ...]:
        # In training the order must not change between a call and an outer checkpoint's repeat.
        return self._wiring.order(self.order, inference, sized=inference)

    def _merge(self, mode: str, name: str) -> Merge:
        adapters = children(self.adapters[name])
        described = [
            describe_optional(adapters.get(source), mode)
            for source in self._wiring.plan.sources[name]
        ]
        return self._wiring.merge(
            name, describe_optional(children(self.blocks).get(name), mode), described, self.axis
        )

    def extra_repr(self) -> str:
        plan = self._wiring.plan
        return (
            f"inputs={list(plan.inputs)}, outputs={list(plan.outputs)}, order={self.order!r}, "
            f"mode={self.mode!r}"
        )


class _Named(nn.Module):
    """Like `ModuleDict`, which refuses names as common as "values", "keys" and "update"."""

    def __init__(self, modules: Mapping[str, nn.Module | None]) -> None:
        super().__init__()
        for name, module in modules.items():
            if hasattr(self, name):
                raise ValueError(
                    "A node or an input cannot be named like an attribute of `nn.Module`. "
                    f"Received: {name!r}"
                )
            if module is not None:
                children(self)[name] = module

    def __getitem__(self, name: str) -> nn.Module:
        module: nn.Module = children(self)[name]
        return module
