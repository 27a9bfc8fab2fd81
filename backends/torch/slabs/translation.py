"""Translating a recording into a program, in which no op changes its input."""

import collections
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from slimskip.backends.algorithms.slabs.program import Reduction, SlabNode
from slimskip.backends.algorithms.tracing.building import Builder, Rule, Unstageable, elementwise
from slimskip.backends.algorithms.tracing.trace import RANDOM, ImageTrace, Lines, TraceValue
from slimskip.backends.structures import map_leaves
from slimskip.backends.torch.layouts import order_of
from slimskip.backends.torch.ops import bounds, reach
from slimskip.backends.torch.ops.operation import Memory, Operation, Traced, traced_in
from slimskip.backends.torch.slabs import calls, convolution, expansions
from slimskip.backends.torch.tracing.recorder import TracedRun

_OF_MEMORY = ("as_strided", "set_", "resize", "_nested", "_sparse", "to_sparse")


class Translation:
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
        self._trains, self._builder = gradients is not None, Builder()
        self._known: dict[
            Traced, tuple[SlabNode, int]
        ] = {}  # with the writes to its memory by then
        self._writes = collections.Counter[Memory]()
        self._given: dict[Traced, SlabNode] = {}
        self._callers = {each.memory for each in run.inputs if self._trains}
        self._where, self._tracks = "", False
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

    def is_outside(self, tensor: Traced) -> bool:
        """Whether the caller or the model would see a write to it."""
        return tensor.memory.is_given or tensor.memory in self._callers

    def node_of(self, tensor: Traced) -> SlabNode:
        if tensor not in self._known and tensor.real is not None and tensor.strides is not None:
            self._give(tensor, (), self._trains and tensor.real.requires_grad)
        node, writes = self._known.get(tensor, (None, 0))
        if node is None or writes != self._writes[tensor.memory]:
            raise Unstageable(
                f"{self._where} reads a tensor that was changed through another one, or that "
                "cannot be followed"
            )
        return node

    def _give(self, tensor: Traced, axes: Collection[int], needs_gradient: bool) -> SlabNode:
        node = self._builder.given(tensor.shape, tensor.dtype.itemsize, tensor.dtype, axes)
        node.needs_gradient = needs_gradient
        self._given[tensor], self._known[tensor] = node, (node, 0)
        return node

    def write(self, tensor: Traced, node: SlabNode) -> None:
        is_real = tensor.real is not None
        hides_a_change = self.node_of(tensor).needs_gradient and (is_real or not self._tracks)
        if hides_a_change or (node.needs_gradient if is_real else self.is_outside(tensor)):
            raise Unstageable(f"{self._where} writes into an input, a weight or a view of one")
        self._writes[tensor.memory] += 1
        self._known[tensor] = node, self._writes[tensor.memory]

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

    def emit(
        self,
        function: Callable[..., Tensor],
        inputs: Sequence[SlabNode],
        shape: Sequence[int],
        dtype: torch.dtype,
        *,
        is_local: bool = False,
        reduction: Reduction | None = None,
        tracks: bool = True,
    ) -> SlabNode:
        """A node of `function(*inputs)`. If `is_local`, it keeps the positions of the first."""
        tracks &= self._tracks
        node = self._node(lambda given, _: function(*given), inputs, shape, dtype, tracks)
        node.reduction = reduction

        def rule(trace: ImageTrace, operands: list[TraceValue], output: TraceValue) -> Lines:
            alike = (x for x in operands if len(x.shape) == len(output.shape))
            return elementwise(trace, list(alike), output)

        cuts_channels = is_local and len(inputs[-1].shape) > len(shape)
        cuts_channels = cuts_channels and any(inputs[-1].shape[d + 1] > 1 for d in inputs[0].lines)
        return self._add(node, rule if is_local and not cuts_channels else None)

    def _node(
        self,
        run: calls.Run,
        inputs: Sequence[SlabNode],
        shape: Sequence[int],
        dtype: torch.dtype,
        tracks: bool,
    ) -> SlabNode:
        node = SlabNode(tuple(shape), dtype.itemsize, dtype, self._where, inputs, run)
        is_float = dtype.is_floating_point or dtype.is_complex
        node.needs_gradient = tracks and is_float and any(x.needs_gradient for x in inputs)
        return node

    def _add(self, node: SlabNode, rule: Rule | None) -> SlabNode:
        if not node.needs_gradient and any(each.needs_gradient for each in node.inputs):
            run = node.run
            assert run is not None
            node.run = lambda inputs, part: run([each.detach() for each in inputs], part)
        return self._builder.add(node, rule)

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
        node.work, node.scratch = bounds.work_of(op), bounds.scratch_in_a_slab(op, like)
        if reach.is_convolution(op.name):
            convolution.pad_only_at_borders(node, op)
        elif op.name == "expand" and not inputs[0].lines:
            self._builder.spread(node)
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
