"""Making a converted twin of a Keras model."""

from collections.abc import Iterator
from typing import Any

from slimskip.backends.keras.internals import compile_config
from slimskip.layers.checks import Mode
from slimskip.layers.conversion_findings import Finding
from slimskip.layers.keras.converted.model import ConvertedModel, why_closed
from slimskip.layers.keras.dispatch import keras

EXPECTED = "`convert` looks for chains of concatenations, and for sums of branches."

_TRAINING_METHODS = (
    *("train_step", "test_step", "predict_step", "compute_loss", "compute_metrics", "metrics"),
    *("compile", "fit", "evaluate", "predict"),
)


def is_converted(model: Any) -> bool:
    return isinstance(model, ConvertedModel)


def convert(model: Any, mode: Mode) -> Any:
    reason = why_closed(model) if isinstance(model, keras.Model) else "it is a layer"
    for name in () if reason else _TRAINING_METHODS:
        if getattr(type(model), name) is not getattr(keras.Model, name):
            reason = f"{type(model).__name__} overrides `{name}`, which would be lost"
    if reason:
        raise TypeError(
            "`convert` needs a built Functional or Sequential model. Convert such a model inside "
            f"this one, and build this one round the result. Received: `{model.name}`; {reason}"
        )
    lean = ConvertedModel.over(model, mode)
    if model.compiled:
        lean.compile(**compile_config(model).config | {"optimizer": model.optimizer})
    return lean


def findings(model: Any) -> Iterator[Finding]:
    return model._lean.findings(model.mode)  # type: ignore[no-any-return]
