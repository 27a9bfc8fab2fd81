"""Regions in eager mode, where each op is taken over as soon as it has run."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from slimskip.backends.algorithms.planning.planner import Planner
from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow import internals
from slimskip.backends.tensorflow.gradients import backward_of, densified
from slimskip.backends.tensorflow.ops import traits
from slimskip.backends.tensorflow.planning.eager import EagerBackward, EagerRecorder, take_off_tapes
from slimskip.backends.tensorflow.planning.recording import Recording, TapedOp
from slimskip.backends.tensorflow.regions.marks import Regions
from slimskip.backends.tensorflow.regions.tape_order import TapeOrder
from slimskip.backends.tensorflow.regions.tree import Region, RegionTree, has_features
from slimskip.backends.tensorflow.values import Replay, Value


class EagerRegions(EagerRecorder, Regions):
    def __init__(self) -> None:
        super().__init__(Recording(Planner(Goal())), set())
        self._tree = RegionTree()
        self._backward = _EagerRegionBackward(self._tree.cheap)
        # A sum of sparse gradients would be concatenated anew at each link.
        self._order = TapeOrder(lambda _, gradient: densified(gradient), _have_one_tape)

    def run(self, function: Callable[[], Any]) -> Any:
        try:
            result = self.record(function)
        finally:
            self.close()
        self._tree.warn_if_little_is_saved()
        return result

    def mark(self, change: Callable[..., None], *tensors: Tensor) -> None:
        values = list(map(self._known, tensors))
        if all(values):
            change(self._tree, *values)

    def on_op(self, taped: TapedOp, inputs: Any, outputs: Any, is_taped: bool) -> None:
        tree = self._tree
        is_taken_over = is_taped and has_features(taped) and not traits.why_not_pure(taped.kind)
        tree.add(taped, is_taken_over, self._recording.obstacles)
        gradient: Callable[..., list[Any]]
        if is_taken_over:
            scope = tf.get_current_name_scope()
            gradient = functools.partial(self._backward.gradient_in, tree.region, taped, scope)
        elif (
            is_taped and taped.kind == "ReadVariableOp"
        ):  # so that a weight's gradients are summed early
            gradient = _handed_on
        else:
            return
        take_off_tapes(outputs)
        self._order.record(tree.borders[-1], taped, inputs, outputs, gradient)


def _have_one_tape(tensors: list[Tensor]) -> bool:
    """A second one may be a layer's own, which began after a tensor's first link."""
    return bool(internals.gradient_orders(tensors) == 1)


def _handed_on(gradient: Any) -> list[Any]:
    return [gradient]


class _EagerRegionBackward(EagerBackward):
    """A value that was made again goes with the last op that refers to it, or with its region."""

    def __init__(self, cheap: weakref.WeakSet[Value]) -> None:
        super().__init__()
        self._cheap = cheap
        self._made = weakref.WeakKeyDictionary[Value, Tensor]()
        self._entered: dict[Region, Sequence[weakref.ref[Value]]] = {}

    def held(self, value: Value) -> Tensor | None:
        tensor = super().held(value)
        return self._made.get(value) if tensor is None else tensor

    def gradient_in(self, region: Region, taped: TapedOp, scope: str, *given: Any) -> Any:
        path = region.path()
        for left in [each for each in self._entered if each not in path]:
            for value in filter(None, (reference() for reference in self._entered.pop(left))):
                self._made.pop(value, None)
        for each in path:
            if each not in self._entered:
                with backward_of(scope):
                    self._enter(each)
        return self.gradient(taped, scope, *given)

    def _enter(self, region: Region) -> None:
        missing = [value for value in region.needs if self.held(value) is None]
        self._made.update(Replay(missing, self.held).run(self._hold_if_cheap))
        self._entered[region] = [weakref.ref(x) for x in missing if x not in self._cheap]

    def _hold_if_cheap(self, value: Value, tensor: Tensor) -> None:
        if value in self._cheap:
            self._made[value] = tensor
