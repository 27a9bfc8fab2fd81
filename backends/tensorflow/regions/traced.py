"""Regions in a graph, with or without XLA. The ops are taken over once they have been traced.

A graph would start every replay as early as it can, and put off the weights' gradients. So each
region waits for all the gradients of the one before it.
"""

import bisect
import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from slimskip.backends.algorithms.planning.planner import Planner
from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.keras.internals import mask_of, set_mask
from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow import internals, shared_memory
from slimskip.backends.tensorflow.planning import copies, custom_gradients
from slimskip.backends.tensorflow.planning.graphs import sequencing, traced
from slimskip.backends.tensorflow.planning.graphs.graph_recorder import (
    MOST_OF_AN_ACTIVATION,
    GraphRecorder,
)
from slimskip.backends.tensorflow.planning.recording import Recording, TapedOp
from slimskip.backends.tensorflow.regions.marks import Regions
from slimskip.backends.tensorflow.regions.tape_order import TapeOrder
from slimskip.backends.tensorflow.regions.tree import Region, RegionTree, has_features, on_lists
from slimskip.backends.tensorflow.tensors import differentiable
from slimskip.backends.tensorflow.values import Replay, Value


class OwnOp(NamedTuple):
    """An op of ours with one result. `like` is the type of an op whose gradient reads the same."""

    like: str
    forward: Callable[..., Tensor]
    gradient: Callable[[Sequence[Tensor], Tensor], list[Tensor | None]]  # (inputs, incoming)


_SAME = OwnOp("Identity", lambda tensor: tensor, lambda _, incoming: [incoming])


class TracedRegions(Regions):
    """`frozen` has the ids of the handles of frozen variables."""

    def __init__(self, frozen: set[int]) -> None:
        self._call = traced.TracedCall()
        self._graph, self._frozen = self._call.graph, frozen
        self._start = self._graph.version
        self._marks: dict[int, list[Any]] = defaultdict(list)
        self._own: dict[Any, OwnOp] = {}
        self._taken: set[Any] = set()
        self._taped_ops: dict[Any, tuple[Region, TapedOp]] | None = None
        self._tree = RegionTree()
        self._backward = _GraphRegionBackward(self._tree)
        self._point = sequencing.SequencePoint()

    def mark(self, change: Callable[..., None], *tensors: Tensor) -> None:
        if all(tf.is_symbolic_tensor(x) and x.graph is self._graph for x in tensors):
            self._marks[self._graph.version - self._start].append((change, tensors))

    def apply(self, own: OwnOp, *inputs: Tensor) -> Tensor:
        """Unlike a `tf.custom_gradient`, it holds nothing, and can be replayed."""
        return self._apply(own, own.forward, inputs)

    def signal_done(self, results: Sequence[Tensor]) -> list[Tensor]:
        self._point = sequencing.SequencePoint()
        return [self._through(self._point.note, tensor) for tensor in results]

    def wait_for_done(self, tensor: Tensor) -> Tensor:
        return self._through(lambda x: self._point.pass_through([x])[0], tensor)

    def _through(self, tie: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        """`tie(tensor)`. Under XLA that is a barrier, which has no gradient and no replay."""
        if not (tf.is_symbolic_tensor(tensor) and differentiable(tensor)):
            return tensor
        same = self._apply(_SAME, tie, [tensor]) if internals.compiling_with_xla() else tie(tensor)
        set_mask(same, mask_of(tensor))
        return same

    def _apply(self, own: OwnOp, first: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """The graph shows it as an `IdentityN` of its result and inputs, like a custom gradient.

        Until that op is taken over, its gradient reads the original inputs.
        """
        with internals.pause_tape():
            result = tf.identity_n([first(*map(tf.stop_gradient, inputs)), *inputs])[0]
        self._own[result.op] = own
        gradient = functools.partial(own.gradient, inputs)
        internals.record_op(own.like, [result], list(inputs), gradient)
        self._call.note_tapes([result])
        internals.own_gradient.set(result.op, lambda _, given, *__: [None, *gradient(given)])
        return result

    def run(self, function: Callable[[], Any]) -> Any:
        result = self._call.run(function)
        self._taken = {*self._own, *filter(traced.has_stock_gradient, self._call.ops)}
        self._taken.update(filter(_is_custom_activation, self._call.ops))
        if internals.is_taping():
            self._read(TapeOrder(self._backward.on_sum, internals.is_recorded))
        for op in self._taken:  # for a function that is differentiated after it is traced
            internals.own_gradient.set(op, self._gradient_of)
        return result

    def _read(self, order: TapeOrder | None) -> dict[Any, tuple[Region, TapedOp]]:
        shapes = copies.LikelyShapes(self._call.ops, None)
        inert = self._call.captured(self._frozen)
        recording, tree = Recording(Planner(Goal())), self._tree
        reader = GraphRecorder(recording, shapes, self._call.results, inert, order is not None)
        replaceable = set(self._call.replaceable(self._taken) if order else ())
        self._taped_ops = taped_ops = {}
        for at, op in enumerate([*self._call.ops, None]):
            for change, tensors in self._marks.get(at, ()):
                change(tree, *map(reader.value_of, tensors))
            if op is None:
                break
            if own := self._own.get(op):
                read, run = reader.read(op), on_lists(own.forward)
                taped = reader.add_as(own.like, read.inputs[1:], read.outputs[:1], run)
                self._backward.own[taped.number] = own
            else:
                taped = reader.add(op)
            if own is None and _is_custom_activation(op):
                self._backward.custom[taped.number] = op
            is_taken_over = op in self._taken and (own is not None or has_features(taped))
            tree.add(taped, is_taken_over and any(taped.wanted), recording.obstacles)
            if is_taken_over:
                taped_ops[op] = tree.region, taped
            if is_taken_over and order and op in replaceable:
                inputs, outputs = traced.ends_on_tape(taped)
                gradient = functools.partial(self._replayed_gradient, op)
                order.record(tree.borders[-1], taped, inputs, outputs, gradient)
        tree.warn_if_little_is_saved()
        return taped_ops

    def _gradient_of(self, op: Any, *given: Any) -> Any:
        taped_ops = self._read(None) if self._taped_ops is None else self._taped_ops
        if op not in taped_ops:
            return internals.stock_gradient(op)(op, *given)
        if op in self._own:
            return [None, *self._replayed_gradient(op, given[0])]
        gradient = functools.partial(self._replayed_gradient, op)
        return traced.gradient_in_graph(taped_ops[op][1], gradient, given)

    def _replayed_gradient(self, op: Any, *given: Any) -> list[Any]:
        assert self._taped_ops is not None
        return self._backward.gradient_in(*self._taped_ops[op], op.name.rpartition("/")[0], *given)


class _GraphRegionBackward(traced.GraphBackward):
    def __init__(self, tree: RegionTree) -> None:
        super().__init__()
        self._tree = tree
        self.own: dict[int, OwnOp] = {}
        self.custom: dict[int, Any] = {}
        self._forget()

    def _forget(self) -> None:
        self._entered: set[Region] = set()
        self._made: dict[Value, Tensor] = {}
        self._point = sequencing.SequencePoint()

    def held(self, value: Value) -> Tensor | None:
        return self._made.get(value) if value.tensor is None else value.tensor

    def differentiate(
        self, taped: TapedOp, inputs: Any, outputs: Any, incoming: Any, scope: str
    ) -> Any:
        if own := self.own.get(taped.number):
            return own.gradient(inputs, incoming[0])
        if op := self.custom.get(taped.number):
            return _custom_gradient(op, inputs, incoming)
        return super().differentiate(taped, inputs, outputs, incoming, scope)

    def on_sum(self, is_last: bool, gradient: Any) -> Any:
        if is_last:  # the layers before must not start while this one holds its activations
            return self._point.pass_through([gradient])[0]
        return self._point.note(gradient)

    def gradient_in(self, region: Region, taped: TapedOp, scope: str, *given: Any) -> list[Any]:
        incoming = list(given)
        if self.starts_another_pass(taped):
            self._forget()
        for each in region.path():
            if each not in self._entered:
                with shared_memory.guarding_reads_of(taped.outputs[0].identity.graph):
                    incoming = self._enter(each, incoming)
        found: list[Any] = self.gradient(taped, scope, *incoming)
        ends = functools.partial(_ends_at, region)
        return self._point.note_gradients(taped, incoming, found, ends)

    def _enter(self, region: Region, incoming: list[Any]) -> list[Any]:
        """Make what the region needs. Ops of several regions run one region after another."""
        self._entered.add(region)
        incoming, self._point = self._point.pass_through(incoming), sequencing.SequencePoint()
        replay = Replay([x for x in region.needs if self.held(x) is None], self.held)
        calls = sorted(replay.calls, key=operator.attrgetter("order"))
        borders, done = self._tree.borders, list[Value]()
        for _, group in itertools.groupby(calls, lambda x: bisect.bisect(borders, x.order)):
            replay.calls = set(some := list(group))
            if done:
                tied = sequencing.hold_back(replay, [replay.at_hand[x] for x in done])
                replay.at_hand.update(zip(done, tied, strict=True))
            else:
                incoming = sequencing.hold_back(replay, incoming)
            replay.run(self._hold_if_cheap)
            done = [value for call in some for value in call.made() if value in replay.at_hand]
        self._made.update(replay.at_hand)
        return incoming

    def _hold_if_cheap(self, value: Value, tensor: Tensor) -> None:
        if value in self._tree.cheap:
            self._made[value] = tensor


def _is_custom_activation(op: Any) -> bool:
    """Whether it is a user's `tf.custom_gradient` with few arguments."""
    is_small = op.type == "IdentityN" and len(op.inputs) <= MOST_OF_AN_ACTIVATION
    return is_small and custom_gradients.is_unknown(op)


def _custom_gradient(op: Any, inputs: Sequence[Tensor], incoming: Sequence[Any]) -> Any:
    """Its function has closed over the original tensors, so we point its ops at `inputs`."""
    graph = tf.compat.v1.get_default_graph()
    again = {id(old): new for old, new in zip(op.inputs, inputs, strict=True)}
    first = len(graph.get_operations())
    found = internals.stock_gradient(op)(op, *incoming)
    for reader in graph.get_operations()[first:]:
        for at, tensor in enumerate(reader.inputs):
            if id(tensor) in again:
                internals.replace_input(reader)(at, again[id(tensor)])
    return found


def _ends_at(region: Region, value: Value) -> bool:
    """Whether no later gradient of the region's features depends on this value's."""
    return value.call is None or value.maker < region.first
