"""Calling a Keras step and head from inside the decoder's loop."""

from typing import Any

from slimskip.backends.algorithms.cross_entropy import Head
from slimskip.backends.algorithms.decoding import Network
from slimskip.backends.keras import scope
from slimskip.backends.keras.internals import flatten_layers, mask_of, set_mask
from slimskip.layers.keras.dispatch import backend, keras
from slimskip.layers.keras.stock import alteration


def call_head(head: Any, features: Any, training: bool | None) -> Any:
    options = {} if training is None else {"training": training}
    if isinstance(head, keras.layers.ReversibleEmbedding):
        options["reverse"] = True
    return head(features, **options)


def linear_weights(head: Any) -> Head | None:
    """The weights of a built head, if using them directly is the same as calling it."""
    if alteration(head):
        return None

    def value(variable: Any) -> Any:
        # Not as the decoder's own dtype policy would round it: the head may have another.
        return None if variable is None else backend.as_tensor(scope.stored_value(variable))

    if type(head) is keras.layers.Dense and head.activation is keras.activations.linear:
        return Head(keras.ops.transpose(value(head.kernel)), value(head.bias))
    if type(head) is keras.layers.ReversibleEmbedding:
        if head.logit_soft_cap is not None or head.reverse_dtype is not None:
            return None
        if head.tie_weights:
            return Head(value(head.embeddings), None)
        return Head(keras.ops.transpose(value(head.reverse_embeddings)), None)
    return None


class Caller:
    """Calls the step such that a second call with the same arguments does the same.

    Keras hangs masks on tensor objects, which a loop or a replay replaces. So the context's masks
    travel beside it as tensors of their own, and the state has none.
    """

    def __init__(self, step: Any, head: Any, training: bool | None) -> None:
        self.step, self.head, self.training = step, head, training
        self.cells = [part for part in flatten_layers(step) if hasattr(part, "reset_dropout_mask")]

    def network(self, linear: Head | None = None) -> Network:
        def step(token: Any, state: Any, masked_context: Any) -> Any:
            result = self.call_step(token, state, masked_context)
            if linear is None or not isinstance(result, tuple | list) or not result:
                return result
            if not keras.ops.is_tensor(result[0]):
                return result
            return keras.ops.cast(result[0], self.head.compute_dtype), *result[1:]

        return Network(step, lambda x: call_head(self.head, x, self.training), linear)

    def call_step(self, token: Any, state: Any, masked_context: Any) -> Any:
        context, masks = masked_context
        for leaf in _tensors(state):
            set_mask(leaf, None)
        for leaf, mask in zip(_tensors(context), masks, strict=True):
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
