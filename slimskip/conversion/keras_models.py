"""Making a converted twin of a Keras model."""

from collections.abc import Iterator
from typing import Any

from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.keras.internals import compile_config
from slimskip.layers.checks import check_mode
from slimskip.layers.conversion_findings import Finding
from slimskip.layers.keras.converted.model import ConvertedModel, why_closed
from slimskip.layers.keras.dispatch import keras

_MOST_NAMED = 10

_TRAINING_METHODS = (
    *("train_step", "test_step", "predict_step", "compute_loss", "compute_metrics", "metrics"),
    *("compile", "fit", "evaluate", "predict"),
)


def is_converted(model: Any) -> bool:
    return isinstance(model, ConvertedModel)


def convert(model: Any, goal: Goal) -> Any:
    if goal.max_bytes is not None:
        raise ValueError(
            "`max_bytes` is for torch modules. Give a Keras model a `mode`. "
            f"Received: max_bytes={goal.max_bytes}"
        )
    reason = why_closed(model) if isinstance(model, keras.Model) else "it is a layer"
    for name in () if reason else _TRAINING_METHODS:
        if getattr(type(model), name) is not getattr(keras.Model, name):
            reason = f"{type(model).__name__} overrides `{name}`, which would be lost"
    if reason:
        raise TypeError(
            "`convert` needs a built Functional or Sequential model. Convert such a model inside "
            f"this one, and build this one round the result. Received: `{model.name}`; {reason}"
        )
    lean = ConvertedModel.over(model, check_mode(goal.mode))
    if model.compiled:
        lean.compile(**compile_config(model).config | {"optimizer": model.optimizer})
    return lean


def findings(model: Any) -> Iterator[Finding]:
    return model._lean.findings(model.mode)  # type: ignore[no-any-return]


def check_converted(model: Any) -> None:
    found = list(findings(model))
    if all(each.path == "left" for each in found):
        reasons = "".join(f"\n  {name}: {why}" for name, _, _, why in found[:_MOST_NAMED])
        raise ValueError(
            "Nothing in this model can be converted. `convert` looks for chains of concatenations, "
            f"and for sums of branches. Received: a model named `{model.name}`{reasons}"
        )


def plan_of(model: Any) -> None:
    """A Keras model is converted by its patterns, and has no plan."""
