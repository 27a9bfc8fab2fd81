"""Whether the Keras head of a `LinearCrossEntropy` or a `Decoder` treats each row on its own."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from slimskip.backends.algorithms.loss.python_state import PythonState
from slimskip.backends.algorithms.loss.row_check import (
    Followed,
    Obstacle,
    RowCheck,
    Shape,
    spans_rows,
)
from slimskip.backends.frameworks import dtype_name
from slimskip.backends.keras import internals
from slimskip.backends.layer_calls import LayerCall, watch
from slimskip.layers import decoder_checks as checks
from slimskip.layers.keras.decoding.heads import call_head, fixed_rank, linear_weights
from slimskip.layers.keras.dispatch import backend, keras

# Without a `noise_shape`, these draw a number of its own for each value.
_NOISE = (
    keras.layers.Dropout,
    keras.layers.AlphaDropout,
    keras.layers.GaussianDropout,
    keras.layers.GaussianNoise,
)


def takes_chunks(layer: Any, features: Any, training: bool | None) -> bool:
    obstacle = _obstacle(layer, features, tuple(features.shape), training)
    if not obstacle and any(map(_keeps_to_one_length, internals.flatten_layers(layer.head))):
        obstacle = Obstacle.COUNTS
    return checks.takes_chunks(_name(layer), obstacle)


def check_rank(layer: Any, features: Any, training: bool | None) -> None:
    """A head that was made for sequences gets features of another rank as sequences of one step."""
    rank = fixed_rank(layer.head) or 2
    if rank not in (2, len(features.shape)):
        _check(layer, features, rank, training)


def check_steps_apart(layer: Any, training: bool | None, could_stack: bool, features: Any) -> None:
    """`could_stack`: the user may expect the head to get all steps at once, whatever it is."""
    built_for = (layer.head.get_build_config() or {}).get("input_shape")
    rank = fixed_rank(layer.head) or len(built_for or features.shape)
    if could_stack or rank > 2:
        _check(layer, features, max(rank, 2), training)


def _check(layer: Any, features: Any, rank: int, training: bool | None) -> None:
    batch = features.shape[0] and max(2, features.shape[0])
    shape = (batch, *[None] * (rank - 2), features.shape[-1])
    obstacle = backend.uncompiled(_obstacle)(layer, features, shape, training)
    checks.check_steps_apart(_name(layer), obstacle, rank)


def _name(layer: Any) -> str:
    return f"`{layer.head.name}` of `{layer.name}`"


def _keeps_to_one_length(layer: Any) -> bool:
    """Such a model would refuse a chunk. A trace lifts that check, for the sake of `tiled`."""
    inputs = getattr(layer, "inputs", None) if isinstance(layer, keras.Model) else None
    return any(size not in (None, 1) for each in inputs or () for size in each.shape[1:-1])


def _obstacle(
    layer: Any, features: Any, shape: Sequence[int | None], training: bool | None
) -> Obstacle | None:
    head = layer.head
    if type(head) is keras.layers.TimeDistributed:  # it keeps the steps apart, whatever it wraps
        head, shape = head.layer, (shape[0] if len(shape) == 3 else None, shape[-1])
    layers = internals.flatten_layers(head)
    norms = (each for each in layers if isinstance(each, keras.layers.BatchNormalization))
    if training and any(norm.trainable for norm in norms):
        return Obstacle.BATCH_NORM
    # While Keras only traces shapes, weights that have just been made have no values yet.
    is_ready = all(internals.raw_value(weight) is not None for weight in head.weights)
    if not (is_ready and backend.follow_head and backend.has_values(features)):
        return None
    if not backend.is_hooked(head) and linear_weights(head):
        return None
    if not all(each.built for each in layers):
        with keras.StatelessScope():  # a trace has no data to make weights from
            call_head(layer.head, features, training)
    state = PythonState(internals.flatten_layers(head), _is_keras_note)
    call = functools.partial(call_head, head, training=training)
    settings = training, dtype_name(features)
    check = RowCheck(call, functools.partial(_follow, features), state, settings)
    return check.obstacle(head, _name(layer), shape)


# The mark of AutoGraph's `do_not_convert`. It would rewrite this when `generate` is traced.
vars(_obstacle)["autograph_info__"] = None


def _is_keras_note(layer: Any, name: str) -> bool:
    return name in internals.NOTES_OF_A_CALL


def _follow(like: Any, call: Callable[[Any], Any], shape: Shape, axis: int) -> Followed:
    """Noise with a number for each row is left out, since a trace refuses all random ops."""
    scopes = []

    def without_noise(each: LayerCall) -> contextlib.AbstractContextManager[None]:
        args, kwargs = each.arguments
        is_noise = type(each.layer) in _NOISE and not getattr(each.layer, "noise_shape", None)
        if is_noise and args and spans_rows(args[0].shape, shape):
            kwargs["training"] = False
        return contextlib.nullcontext()

    def stateless(features: Any) -> Any:
        with watch("keras", without_noise), keras.StatelessScope(collect_losses=True) as scope:
            scopes.append(scope)
            return call(features)

    assert backend.follow_head is not None
    run = backend.follow_head(like, stateless, shape, axis)
    writes = any(scope.state_mapping or scope.losses for scope in scopes)
    return run._replace(obstacle=Obstacle.WRITES) if writes else run
