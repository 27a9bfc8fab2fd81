"""Calling a Keras step from inside the decoder's loop."""

from functools import partial
from typing import Any

from slimskip.backends.algorithms import nests
from slimskip.backends.algorithms.decoding import Network
from slimskip.backends.algorithms.loss.scoring import Projection
from slimskip.backends.keras.internals import flatten_layers, mask_of, set_mask
from slimskip.layers.keras.dispatch import keras

_OWN_SPECS = ("compute_output_spec", "compute_output_shape")


class Caller:
    """Calls the step in the same way in every kind of loop.

    Keras hangs masks on tensor objects, which a graph's loop replaces. So the context's masks
    travel beside it as tensors of their own, and the state has none.
    """

    def __init__(self, step: Any, head: Any, training: bool | None) -> None:
        self.step, self.head, self.training = step, head, training
        self.cells = [part for part in flatten_layers(step) if hasattr(part, "reset_dropout_mask")]

    def network(self, projection: Projection) -> Network:
        def step(token: Any, state: Any, masked_context: Any) -> Any:
            result = self.call_step(token, state, masked_context)
            if projection.linear is None or not isinstance(result, tuple | list) or not result:
                return result
            if not keras.ops.is_tensor(result[0]):
                return result
            return keras.ops.cast(result[0], self.head.compute_dtype), *result[1:]

        return Network(step, projection)

    def call_step(self, token: Any, state: Any, masked_context: Any) -> Any:
        context, masks = masked_context
        for leaf in _tensors(state):
            set_mask(leaf, None)
        leaves = _tensors(context)
        if len(leaves) != len(masks):
            raise ValueError(
                "`step` must not add tensors to its context, or take any out. Keep them in the "
                f"state. Received: {len(masks)} tensors, then {len(leaves)}"
            )
        for leaf, mask in zip(leaves, masks, strict=True):
            set_mask(leaf, mask)
        options = {} if self.training is None else {"training": self.training}
        self._forget_dropout_masks()
        try:
            return self.step(token, state, context, **options)
        finally:
            self._forget_dropout_masks()

    def _forget_dropout_masks(self) -> None:
        """A recurrent cell would keep its first mask for ever, and carry it out of a graph loop."""
        for cell in self.cells:
            cell.reset_dropout_mask()
            cell.reset_recurrent_dropout_mask()


def with_masks(context: Any) -> tuple[Any, list[Any]]:
    return context, [mask_of(leaf) for leaf in _tensors(context)]


def _tensors(nest: Any) -> list[Any]:
    return [leaf for leaf in keras.tree.flatten(nest) if keras.ops.is_tensor(leaf)]


def call_symbolically(step: Any, token: Any, state: Any, context: Any) -> Any:
    """Keras refuses a symbolic call whose result holds None, as a state and extras may."""
    call = _SymbolicStep(step)
    try:
        tensors = call.compute_output_spec(token, state, context)
    except Exception:
        if all(getattr(type(step), x) is getattr(keras.Layer, x) for x in _OWN_SPECS):
            raise
        return step(token, state, context)  # it cannot be traced, and so states its results
    return call.rebuild(tensors)


def with_stand_ins(specs: Any) -> Any:
    """A node of Keras's graph has a tensor for each result, so one stands in for each None."""
    return keras.tree.map_structure(lambda x: _StandIn(()) if x is None else x, specs)


def with_nones(results: Any) -> Any:
    if not any(isinstance(x, _StandIn) for x in keras.tree.flatten(results)):
        return results
    return keras.tree.map_structure(lambda x: None if isinstance(x, _StandIn) else x, results)


class _StandIn(keras.KerasTensor):
    pass


class _SymbolicStep(keras.Operation):
    def __init__(self, step: Any) -> None:
        super().__init__(name="step")
        self.step = step

    def call(self, *given: Any) -> Any:
        result = self.step(*given)
        pack = partial(keras.tree.pack_sequence_as, result)
        tensors, self.rebuild = nests.split(keras.tree.flatten(result), keras.ops.is_tensor, pack)
        return tensors
