"""`add_loss=True`, and the refusal of what Keras's own step would then get wrong."""

import inspect
from collections.abc import Iterator
from typing import Any

from slimskip.backends.frameworks import dtype_name
from slimskip.backends.keras.internals import compile_config
from slimskip.layers.keras.decoding.compiled import ACCURACIES, for_each_output
from slimskip.layers.keras.dispatch import backend, keras

_ADVICE = "End a `ChunkedModel` in its logits"


def add_loss_of(layer: Any, loss: Any, *, is_weighted: bool) -> None:
    layer.add_loss(loss)
    if not backend.exporting():
        backend.uncompiled(_check_step)(layer, is_weighted)


def _check_step(layer: Any, is_weighted: bool) -> None:
    """Only `compute_loss` sees the outputs and `sample_weight`, so stand in for its next call."""
    if (model := _stepping_model()) is None:
        return
    own = vars(model).get("compute_loss")

    def compute_loss(
        x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None, **more: Any
    ) -> Any:
        vars(model).pop("compute_loss", None)
        if own is not None:
            vars(model)["compute_loss"] = own
        if not is_weighted:
            _refuse_weights(layer, sample_weight)
        _check_metrics(model, layer, y_pred)
        return model.compute_loss(x, y, y_pred, sample_weight, **more)

    vars(model)["compute_loss"] = compute_loss


def _stepping_model() -> Any:
    """The one whose step Keras is running, which it shows to no layer."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        is_step = frame.f_code.co_name in ("train_step", "test_step")
        if is_step and frame.f_globals.get("__name__", "").startswith("keras."):
            return frame.f_locals.get("self")
    return None


def _refuse_weights(layer: Any, sample_weight: Any) -> None:
    if any(each is not None for each in keras.tree.flatten(sample_weight)):
        raise ValueError(
            f"`sample_weight` and `class_weight` do not reach the loss that `{layer.name}` adds "
            f"with add_loss=True. {_ADVICE}, or give it `weights=`. Received: weights=None"
        )


def _check_metrics(model: Any, layer: Any, outputs: Any) -> None:
    options = compile_config(model).config
    for name in ("metrics", "weighted_metrics"):
        for metric, output in _pairs(model, options.get(name), outputs):
            if _reads_scores(metric) and (not len(output.shape) or "int" in dtype_name(output)):
                raise ValueError(
                    "This metric needs logits, and would be wrong for the loss or the predictions "
                    f"of `{layer.name}`. {_ADVICE}, or use `keras.metrics.Accuracy()` on "
                    f'returns="predictions". Received: {metric!r}'
                )


def _reads_scores(metric: Any) -> bool:
    """Whether it takes an output's last axis for the classes, as Keras's "accuracy" does."""
    if isinstance(metric, str):
        return metric in ACCURACIES or "categorical" in metric.lower()
    return "categorical" in getattr(metric, "__name__", type(metric).__name__).lower()


def _pairs(model: Any, metrics: Any, outputs: Any) -> Iterator[tuple[Any, Any]]:
    """Each metric with the output that `compile` gives it."""
    groups = for_each_output(model, metrics, outputs)
    for group, output in zip(groups, keras.tree.flatten(outputs), strict=False):
        if keras.ops.is_tensor(output):
            yield from ((metric, output) for metric in group)
