"""Translating a recording into a program, in which no op changes its input."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from slimskip.backends.algorithms.slabs.program import SlabNode
from slimskip.backends.algorithms.tracing.building import Rule, Unstageable
from slimskip.backends.algorithms.tracing.trace import RANDOM, ImageTrace, Lines, TraceValue
from slimskip.backends.structures import map_leaves
from slimskip.backends.torch.layouts import order_of
from slimskip.backends.torch.ops import bounds, reach
from slimskip.backends.torch.ops.operation import Operation, Traced, traced_in
from slimskip.backends.torch.slabs import calls, convolution, expansions
from slimskip.backends.torch.slabs.writer import ProgramWriter
from slimskip.backends.torch.tracing.recorder import TracedRun

_OF_MEMORY = ("as_strided", "set_", "resize", "_nested", "_sparse", "to_sparse")


class Translation(ProgramWriter):
    """Making it raises `Unstageable`.

    Args:
        axes: those of each input that has `rank` dimensions.
        gradients: whether each input needs one, in training. None is for inference.
    """

    def __init__(
        self,
        run: TracedRun,
        axes: Collection[int],
        rank: int,
        gradients: Sequence[bool] | None = None,
    ) -> None:
        super().__init__(run.inputs, trains=gradients is not None)
        self.inputs = [
            self._give(each, axes if each.ndim == rank else (), bool(gradients and gradients[at]))
            for at, each in enumerate(run.inputs)
        ]
        for op in run.operations:
            self._follow(op)
        outputs = [
            self._builder.output(self.node_of(x), self._handing_over(x)) for x in run.results
        ]
        self._commit_writes()
        self.program = self._builder.finish(outputs)

    def stores(self) -> dict[SlabNode, Tensor]:
        """The real tensors that the model read, as they were before it wrote to them."""
        return {
            node: real.clone() if self._writes[each.memory] or real.is_inference() else real
            for each, node in self._given.items()
            if (real := each.real) is not None
        }

    def _commit_writes(self) -> None:
        """Each real tensor that the model wrote gets its last value."""
        for tensor, first in self._given.items():
            if tensor.real is not None and (last := self._known[tensor][0]) is not first:
                node = self.emit(tensor.real.copy_, [last], first.shape, first.dtype, tracks=False)
                node.has_effect = True

    def _handing_over(self, result: Traced) -> calls.Run:
        """In training a result is a tensor of its own, laid out as plain code would have it."""
        if not self._trains:
            return lambda inputs, _: inputs[0]
        order = order_of(result.strides or ())
        like: dict[str, Any] = {"dtype": result.dtype, "device": result.device}
        return lambda inputs, part: torch.empty_permuted(part.shape, order, **like).copy_(inputs[0])

    def _follow(self, op: Operation) -> None:
        self._where, self._tracks = op.where, op.tracks
        self._check(op)
        nodes = [self._result(op, number) for number in range(len(op.results))]
        if op.written:
            self.write(op.first, nodes[0])
        for tensor, node in zip(op.results, nodes, strict=True):
            self._known[tensor] = node, self._writes[tensor.memory]

    def _check(self, op: Operation) -> None:
        if op.written and (len(op.results) > 1 or op.written[0] is not op.first):
            raise Unstageable(f"{op.where} writes into an argument other than its first")
        moves_memory = op.name.startswith(_OF_MEMORY) or (op.written and op.traits.is_view)
        hides_writes = op.traits.statistics and op.rule is None
        is_foreign = op.traits.is_foreign and self._trains
        if (moves_memory and op.rule is None) or hides_writes or is_foreign:
            raise Unstageable(f"{op.where} is not an op that can run on a part of a tensor")
        if op.is_random and not self._trains:
            raise Unstageable(f"{op.where} {RANDOM}")

    def _result(self, op: Operation, number: int) -> SlabNode:
        if expansions.needs_statistics(op):
            return expansions.norm(self, op)
        if op.is_random and "dropout" in op.name and (found := expansions.dropout(self, op)):
            return found
        like, run = op.results[number], calls.run_of(op, number)
        inputs = list(map(self.node_of, traced_in(op.given)[op.reads_only_layout :]))
        node = self._node(run, inputs, like.shape, like.dtype, op.passes_gradient)
        node.has_effect = op.is_random
        if op.is_random and (node.needs_gradient or len(op.results) > 1):
            raise Unstageable(f"{op.where} draws random numbers, which backward would need")
        if not op.is_random and not op.reads_only_layout:
            self._builder.link(node, _rule_of(op, number))
        if node.refusal and (found := expansions.reduction(self, op, number)):
            return found
        node.work = bounds.work_of(op)
        if reach.is_convolution(op.name):
            convolution.pad_only_at_borders(node, op)
        elif op.name == "expand" and not inputs[0].lines:
            self._builder.spread(node)
        node.scratch = bounds.scratch_in_a_slab(op, like, self._trains, node.pads_itself)
        return self._add(node, None)


def _rule_of(op: Operation, number: int) -> Rule:
    def rule(trace: ImageTrace, operands: list[TraceValue], output: TraceValue) -> Lines:
        values = iter(operands)
        named = map_leaves(lambda x: next(values) if isinstance(x, Traced) else x, op.given)
        arguments = op.arguments | {name: x for name, x in named.items() if x is not None}
        return (op.rule or reach.refuse)(
            trace, op.name, arguments | {"output_number": number}, output
        )

    return rule
