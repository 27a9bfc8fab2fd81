"""A model's compiled losses and metrics, when an output is `DeferredLogits`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from slimskip.backends.keras import internals
from slimskip.conversion.keras.heads.logits import DeferredLogits
from slimskip.conversion.keras.stand_ins import StandIns, own_method
from slimskip.layers.keras.decoding.compiled import ACCURACIES, for_each_output
from slimskip.layers.keras.dispatch import keras

_CROSS_ENTROPY = keras.losses.sparse_categorical_crossentropy
# Each gives one value for a row, from that row's logits and label.
_ROW_METRICS = (
    keras.metrics.sparse_categorical_accuracy,
    keras.metrics.sparse_top_k_categorical_accuracy,
    _CROSS_ENTROPY,
)


def why_whole(model: Any, outputs: Any, place: int) -> str | None:
    """Which loss or metric of that output needs all its logits at once."""
    if not (losses := _given(model, "loss", outputs, place)):
        return "that output has no compiled loss"
    for loss in losses:
        if not _is_cross_entropy(loss):
            return f"the loss `{_name(loss)}` needs the whole logits"
    for option in ("metrics", "weighted_metrics"):
        for metric in _given(model, option, outputs, place):
            if not _works_on_rows(metric):
                return f"the metric `{_name(metric)}` needs the whole logits"
    return None


def _is_cross_entropy(loss: Any) -> bool:
    """Whether it is Keras's own sparse one, over the last axis."""
    if isinstance(loss, str):
        return loss in (
            _CROSS_ENTROPY.__name__,
            keras.losses.SparseCategoricalCrossentropy.__name__,
        )
    is_stock = (
        type(loss).__module__.startswith("keras.") and getattr(loss, "fn", None) is _CROSS_ENTROPY
    )
    return loss is _CROSS_ENTROPY or (is_stock and loss.get_config().get("axis", -1) == -1)


def _works_on_rows(metric: Any) -> bool:
    if isinstance(metric, str):
        return metric in (*ACCURACIES, *(each.__name__ for each in _ROW_METRICS))
    if getattr(type(metric), "update_state", None) is keras.metrics.MeanMetricWrapper.update_state:
        if own_method(metric, internals.metric_function.name) not in _ROW_METRICS:
            return False
        options = metric.get_config()
        return options.get("axis", -1) == -1 and not options.get("from_sorted_ids")
    return any(metric is each for each in _ROW_METRICS)


def _given(model: Any, option: str, outputs: Any, place: int) -> list[Any]:
    options = internals.compile_config(model).config if model.compiled else {}
    return for_each_output(model, options.get(option), outputs)[place]


def _name(given: Any) -> str:
    return given if isinstance(given, str) else getattr(given, "__name__", type(given).__name__)


def rerouting(model: Any) -> list[StandIns]:
    """Contexts in which the model's `compute_loss` and `compute_metrics` take deferred logits."""
    losses, metrics = internals.compiled_loss(model), internals.compiled_metrics(model)

    def call(y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        rerouted = _Rerouted(losses, partial(_loss, metrics is not None))
        total = type(losses).call(rerouted, y_true, y_pred, sample_weight)
        # Keras updates the metrics after the optimiser's step, when the head has changed.
        if metrics is not None:
            _update_metrics(metrics, True, y_true, y_pred, sample_weight)
        return total

    later = {} if metrics is None else {metrics: partial(_update_metrics, metrics, False)}
    return [StandIns({losses: call}), StandIns(later, "update_state")]


class _Rerouted:
    """The compiled loss as its own `call` sees it, in which each loss runs through `wrapper`."""

    def __init__(self, compiled: Any, wrapper: Callable[..., Any]) -> None:
        self._compiled, self._wrapper = compiled, wrapper

    def __getattr__(self, name: str) -> Any:
        if name != internals.flat_losses.name:
            return getattr(self._compiled, name)
        entries = internals.flat_losses(self._compiled)
        return [entry._replace(loss=partial(self._wrapper, entry.loss)) for entry in entries]


def _loss(predicts: bool, criterion: Any, y_true: Any, y_pred: Any, sample_weight: Any) -> Any:
    if isinstance(y_pred, DeferredLogits) and _is_cross_entropy(criterion):
        return y_pred.loss(criterion, y_true, sample_weight, predicts)
    return criterion(y_true, _whole(y_pred), sample_weight)


def _update_metrics(
    compiled: Any, of_deferred: bool, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> None:
    """Update either the metrics of the deferred outputs, or those of the others."""
    if not compiled.built:
        compiled.build(y_true, y_pred)
    updates = {each: partial(_update_metric, each, of_deferred) for each in compiled.metrics}
    with StandIns(updates, "update_state"):
        type(compiled).update_state(compiled, y_true, y_pred, sample_weight)


def _update_metric(
    metric: Any, of_deferred: bool, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> None:
    if isinstance(y_pred, DeferredLogits) != of_deferred:
        return
    update = partial(own_method(metric, "update_state"), sample_weight=sample_weight)
    if not (of_deferred and _works_on_rows(metric)):
        update(y_true, _whole(y_pred))
        return
    name = internals.metric_function.name
    with StandIns({metric: partial(_metric_values, own_method(metric, name))}, name):
        update(y_true, y_pred)


def _metric_values(
    function: Callable[..., Any], y_true: Any, y_pred: DeferredLogits, **options: Any
) -> Any:
    return y_pred.metric(function, y_true, **options)


def _whole(y_pred: Any) -> Any:
    return y_pred.whole() if isinstance(y_pred, DeferredLogits) else y_pred
