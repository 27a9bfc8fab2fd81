"""Calling a Keras head, or reading its weights in place of that."""

from typing import Any

from slimskip.backends.algorithms.loss.cross_entropy import Head
from slimskip.backends.algorithms.loss.scoring import Projection
from slimskip.backends.keras import scope
from slimskip.backends.keras.decoder import PlainDecoderOps
from slimskip.backends.protocols.decoder import DecoderOps
from slimskip.layers import decoder_checks as checks
from slimskip.layers.keras.dispatch import backend, keras, runs_lean
from slimskip.layers.keras.stock import alteration


def call_head(head: Any, features: Any, training: bool | None) -> Any:
    options = {} if training is None else {"training": training}
    if isinstance(head, keras.layers.ReversibleEmbedding):
        options["reverse"] = True
    rank = fixed_rank(head)
    if rank in (None, len(features.shape)):
        return head(features, **options)
    rows = keras.ops.reshape(features, (-1, *[1] * (rank - 2), features.shape[-1]))
    outputs = head(rows, **options)
    if isinstance(features, keras.KerasTensor):
        return keras.KerasTensor((*features.shape[:-1], outputs.shape[-1]), outputs.dtype)
    return keras.ops.reshape(outputs, (*keras.ops.shape(features)[:-1], outputs.shape[-1]))


def fixed_rank(head: Any) -> Any:
    """Some heads take one rank only, though a chunk has two axes and the whole may have more."""
    if isinstance(head, keras.layers.TimeDistributed):
        return 3
    inputs = getattr(head, "inputs", None) if isinstance(head, keras.Model) else None
    return len(inputs[0].shape) if inputs else None


def engine(layer: Any, step: Any, mode: str, length: int | None, training: bool | None) -> Any:
    """The backend's primitives for `layer`, and the `Projection` of its head."""
    # While Keras only traces shapes, weights that have just been made have no values yet.
    tracing = any(scope.stored_value(variable) is None for variable in layer.variables)
    mode = mode if runs_lean(mode, "decoder") and not tracing else "plain"
    head, can_read = layer.head, False
    ops: DecoderOps | PlainDecoderOps = PlainDecoderOps()
    if backend.decoder is not None:
        ops, can_read = backend.decoder(step, head, mode, length, bool(training))

    def probe(features: Any) -> Any:
        with keras.StatelessScope():  # drops new statistics, seeds and losses
            return call_head(head, features, training)

    projection = Projection(
        lambda features: call_head(head, features, training),
        linear_weights(head) if can_read else None,
        layer.logit_soft_cap,
        ends_in_softmax(head),
        probe,
    )
    return ops, checks.check_projection(projection)


def an_index() -> Any:
    """In the dtype that predictions have if no tokens or targets set it."""
    return keras.KerasTensor((1,), backend.index_dtype if backend.decoder else "int32")


def ends_in_softmax(head: Any) -> bool:
    while isinstance(head, keras.Sequential | keras.Function) and getattr(head, "layers", None):
        if isinstance(head, keras.Function) and head.operations[-1] is not head.layers[-1]:
            return False
        head = head.layers[-1]
    if type(head) is keras.layers.TimeDistributed:
        return ends_in_softmax(head.layer)
    is_stock = type(head).__module__.startswith("keras.")
    activation = getattr(head, "activation", None) if is_stock else None
    return isinstance(head, keras.layers.Softmax) or activation is keras.activations.softmax


def linear_weights(head: Any) -> Head | None:
    """The weights of a built head, if using them directly gives its logits."""
    if not head.built or alteration(head):
        return None
    if type(head) is keras.layers.Dense:
        is_linear = head.activation in (keras.activations.linear, keras.activations.softmax)
    else:
        is_embedding = type(head) is keras.layers.ReversibleEmbedding
        is_linear = is_embedding and head.logit_soft_cap is None and head.reverse_dtype is None
    return weights_of(head) if is_linear else None


def weights_of(head: Any) -> Head:
    """Those of the product in a `Dense` or a `ReversibleEmbedding`, with any LoRA weights added."""

    def value(weight: Any) -> Any:
        # Not as the outer layer's dtype policy would round it: the head may have another.
        is_variable = isinstance(weight, keras.Variable)
        return backend.as_tensor(scope.stored_value(weight)) if is_variable else weight

    if isinstance(head, keras.layers.Dense):
        return Head(keras.ops.transpose(value(head.kernel)), value(head.bias))
    if head.tie_weights:
        return Head(value(head.embeddings), None)
    return Head(keras.ops.transpose(value(head.reverse_embeddings)), None)
