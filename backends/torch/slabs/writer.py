"""Writing a program node by node. A write to a tensor makes a new node stand for it."""

import collections
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from slimskip.backends.algorithms.slabs.program import Reduction, SlabNode
from slimskip.backends.algorithms.tracing.building import Builder, Rule, Unstageable, elementwise
from slimskip.backends.algorithms.tracing.trace import ImageTrace, Lines, TraceValue
from slimskip.backends.torch.ops.operation import Memory, Traced
from slimskip.backends.torch.slabs import calls


class ProgramWriter:
    def __init__(self, inputs: Sequence[Traced], trains: bool) -> None:
        self._trains, self._builder = trains, Builder()
        # Each tensor's node, with the number of writes to its memory by then.
        self._known: dict[Traced, tuple[SlabNode, int]] = {}
        self._writes = collections.Counter[Memory]()
        self._given: dict[Traced, SlabNode] = {}
        self._callers = {each.memory for each in inputs if trains}
        self._where, self._tracks = "", False  # of the present op

    def is_outside(self, tensor: Traced) -> bool:
        """Whether the caller or the model would see a write to it."""
        return tensor.memory.is_given or tensor.memory in self._callers

    def node_of(self, tensor: Traced) -> SlabNode:
        if tensor not in self._known and tensor.real is not None and tensor.strides is not None:
            self._give(tensor, (), self._trains and tensor.real.requires_grad)
        node, writes = self._known.get(tensor, (None, 0))
        if node is None or writes != self._writes[tensor.memory]:
            raise self._builder.obstacle(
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
