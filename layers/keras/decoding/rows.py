"""Whether the Keras head of a `LinearCrossEntropy` or a `Decoder` treats each row on its own."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from slimskip.backends.algorithms.loss import python_state, row_check
from slimskip.backends.algorithms.loss.row_check import Obstacle, Rehearsed
from slimskip.backends.frameworks import dtype_name
from slimskip.backends.keras import internals
from slimskip.layers import decoder_checks as checks
from slimskip.layers.keras.decoding.heads import call_head, fixed_rank
from slimskip.layers.keras.dispatch import backend, keras


def takes_chunks(layer: Any, features: Any, training: bool | None) -> bool:
    obstacle = _obstacle(layer.head, features, len(features.shape), training)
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
    obstacle = backend.uncompiled(_obstacle)(layer.head, features, rank, training)
    checks.check_steps_apart(_name(layer), obstacle, rank)


def _name(layer: Any) -> str:
    return f"`{layer.head.name}` of `{layer.name}`"


def _obstacle(head: Any, features: Any, rank: int, training: bool | None) -> Obstacle | None:
    layers = internals.flatten_layers(head)
    # These need no rehearsal, in which a synchronised one would wait for the other replicas.
    norms = (each for each in layers if isinstance(each, keras.layers.BatchNormalization))
    if training and any(norm.trainable for norm in norms):
        return Obstacle.BATCH_NORM
    # While Keras only traces shapes, weights that have just been made have no values yet.
    has_values = all(internals.raw_value(weight) is not None for weight in head.weights)
    if not (has_values and backend.rehearsal and backend.can_rehearse(features)):
        return None
    settings = training, python_state.settings(layers, _calls_of(layers))
    return row_check.obstacle_of(
        head, settings, _Rehearsals(head, features, training), features, rank
    )


def _calls_of(layers: Sequence[Any]) -> list[Any]:
    return [layer.call for layer in layers]


class _Rehearsals:
    def __init__(self, head: Any, like: Any, training: bool | None) -> None:
        self._head, self._like, self._training = head, like, training
        self._is_prepared = False

    def __call__(self, given: Sequence[np.ndarray], as_in_inference: bool) -> Rehearsed:
        if not self._is_prepared:
            self._prepare(given[0])
        with self._rehearsal() as has_changed:
            samples = []
            for values in given:
                outputs = self._call(values, self._training and not as_in_inference)
                samples.append(_to_numpy(row_check.sample(outputs)))
            return Rehearsed(samples, dtype_name(outputs), has_changed())

    def _prepare(self, values: np.ndarray) -> None:
        if not all(layer.built for layer in internals.flatten_layers(self._head)):
            with keras.StatelessScope():  # a rehearsal would undo half of what `build` does
                call_head(self._head, self._like, self._training)
        with self._rehearsal():
            if backend.escapes_keras(lambda: self._call(values, self._training)):
                raise ValueError("A rehearsal would leave traces.")
        self._is_prepared = True

    def _call(self, values: np.ndarray, training: bool | None) -> Any:
        features = keras.ops.convert_to_tensor(values.copy())
        return call_head(self._head, keras.ops.cast(features, dtype_name(self._like)), training)

    @contextlib.contextmanager
    def _rehearsal(self) -> Iterator[Callable[[], bool]]:
        head, layers = self._head, internals.flatten_layers(self._head)
        with (
            backend.rehearsal(head, self._like) as has_changed_outside_keras,
            python_state.restored(layers, _calls_of(layers), keras.ops.is_tensor),
            keras.StatelessScope(list(_stand_ins(head)), collect_losses=True) as scope,
        ):
            state = [*head.weights, *(x for metric in head.metrics for x in metric.variables)]
            before = list(map(scope.get_current_value, state))

            def has_changed() -> bool:
                pairs = zip(map(scope.get_current_value, state), before, strict=True)
                is_written = any(now is not then for now, then in pairs)
                return is_written or bool(scope.losses) or has_changed_outside_keras()

            yield has_changed


def _stand_ins(head: Any) -> Iterator[tuple[Any, np.ndarray]]:
    for weight in head.weights:
        if "float" in weight.dtype:
            corner = row_check.corner(backend.as_tensor(internals.raw_value(weight)))
            if (values := row_check.stand_in(_to_numpy(corner), weight.shape)) is not None:
                yield weight, values


def _to_numpy(tensor: Any) -> np.ndarray:
    return np.array(keras.ops.convert_to_numpy(tensor), np.float64)
