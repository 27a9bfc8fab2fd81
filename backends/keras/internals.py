"""Keras's private names. Each has a fallback, or raises `MissingInternal` where it is needed.

Importing this and loading a saved model need none of the `keras.src` paths.
"""

import contextlib
from typing import Any

import keras

from slimskip.backends.private import Attribute, Internal

OPS = "keras.src.ops."  # the package of the classes behind `keras.ops`
_COMMON, _FUNCTIONAL = "keras.src.backend.common.", "keras.src.models.functional:"

get_state = Internal(_COMMON + "global_state:get_global_attribute")
set_state = Internal(_COMMON + "global_state:set_global_attribute")
_global_state = Internal(_COMMON + "global_state")
call_context = Internal("keras:Layer._get_call_context")
close_call_context = Internal("keras:Layer._maybe_reset_call_context")
mask_of = Internal(_COMMON + "masking:get_keras_mask", lambda x: getattr(x, "_keras_mask", None))
set_mask = Internal(_COMMON + "masking:set_keras_mask", lambda x, m: setattr(x, "_keras_mask", m))

# A variable's, whatever the stateless and the autocast scope.
raw_value, raw_dtype = Attribute("_value"), Attribute("_dtype")

flatten_layers = Internal("keras:Layer._flatten_layers")
clear_losses = Internal("keras:Layer._clear_losses")
name_scope = Internal("keras:Layer._open_name_scope", lambda layer: contextlib.nullcontext())
sublayers, own_weights = Attribute("_layers"), Attribute("_trainable_variables")
# Unlike the public setters, these do not reach into the sublayers.
own_trainable, own_policy = Attribute("_trainable"), Attribute("_dtype_policy")
takes_training = Attribute("_call_has_training_arg")
FUSES_DIRECTIONS = ("_can_attempt_fused_lstm", "_can_attempt_fused_gru")  # of `Bidirectional`
remat_mode = Attribute("_remat_mode")
tracker, start_tracking = Attribute("_tracker"), Internal("keras:Layer._initialize_tracker")
MANUAL_INPUT_SPEC = "_manual_input_spec"
NOTES_OF_A_CALL = ("_called", "_parent_path", "_path")  # attributes that any call of a layer sets

inner_functional, nodes_by_depth = Attribute("_functional"), Attribute("_nodes_by_depth")
standardise_inputs, compile_config = Attribute("_standardize_inputs"), Attribute("_compile_config")
compiled_loss, compiled_metrics = Attribute("_compile_loss"), Attribute("_compile_metrics")
flat_losses, metric_function = Attribute("_flat_losses"), Attribute("_fn")
unpack_singleton = Internal(_FUNCTIONAL + "unpack_singleton")
# Before Keras 3.16, a model's own `training`, unless None, replaces that of every call in it.
MODEL_OVERRIDES = Internal(_FUNCTIONAL + "operation_fn").found is not None


def track_the_same(layer: Any, other: Any) -> None:
    """Give a new `layer` the variables, sublayers, metrics and seeds of `other`."""
    for kind, (_, store) in tracker(other).config.items():
        for each in store:
            tracker(layer).add_to_store(kind, each)
    tracker(layer).locked = tracker(other).locked


def open_scopes() -> list[Any]:
    """The containers in which this thread keeps `training`, and its autocast and name scopes."""
    state, context = vars(_global_state.get().GLOBAL_STATE_TRACKER), get_state("current_call_ctx")
    stacks = [each for each in state.values() if isinstance(each, list)]
    return [state, *stacks, *([vars(context)] if context else [])]


def functional_class() -> Any:
    if (found := Internal(_FUNCTIONAL + "Functional").found) is not None:
        return found
    x = keras.Input((1,), name="x")  # a last resort, since a layer fixes the global dtype policy
    return type(keras.Model(x, x, name="probe"))
