"""Making a converted twin of a Keras model."""

from collections.abc import Iterator
from typing import Any

from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.algorithms.planning.summary import Summary
from slimskip.backends.keras import internals
from slimskip.conversion.findings import Finding
from slimskip.conversion.keras.graph import Functional, functional_of
from slimskip.conversion.keras.subclassed import converted_copy
from slimskip.layers.keras.converted.model import ConvertedModel
from slimskip.layers.keras.dispatch import keras
from slimskip.layers.keras.stock import alteration

_TRAINING_METHODS = (
    *("train_step", "test_step", "predict_step", "compute_loss", "compute_metrics", "metrics"),
    *("compile", "fit", "evaluate", "predict"),
)


def is_converted(model: Any) -> bool:
    return hasattr(model, "_slimskip_conversion")


def convert(model: Any, goal: Goal) -> Any:
    if not isinstance(model, keras.Model):
        raise TypeError(
            "`convert` needs a model. Wrap a layer in `slimskip.layers.keras.Recompute` instead. "
            f"Received: the layer `{model.name}`"
        )
    if not _is_only_a_graph(model):
        _check_copyable(model)
        return converted_copy(model, goal)
    lean = ConvertedModel.over(model, goal)
    if model.compiled:
        lean.compile(**internals.compile_config(model).config | {"optimizer": model.optimizer})
    return lean


def findings(model: Any) -> Iterator[Finding]:
    return model._slimskip_conversion().findings(model)  # type: ignore[no-any-return]


def plan_of(model: Any) -> Summary | None:
    return model._slimskip_conversion().plan()  # type: ignore[no-any-return]


def _is_only_a_graph(model: Any) -> bool:
    """Whether its graph holds all its weights, and its class calls and trains it as Keras does."""
    cls, graph = type(model), functional_of(model)
    if graph is None or alteration(model):
        return False
    stock = ConvertedModel if isinstance(model, ConvertedModel) else keras.Model
    in_graph = {id(weight) for layer in graph.layers for weight in layer.weights}
    return (
        cls.call in (Functional.call, keras.Sequential.call, ConvertedModel.call)
        and all(getattr(cls, name) is getattr(stock, name) for name in _TRAINING_METHODS)
        and in_graph.issuperset(map(id, model.weights))
    )


def _check_copyable(model: Any) -> None:
    if "call" in vars(model):
        raise TypeError(
            "A `call` that is set on the model itself would go on running the original. Define it "
            f"in a class. Received: `{model.name}`"
        )
    if not model.built and type(model).build not in (keras.Model.build, keras.Sequential.build):
        raise ValueError(
            "Build the model or call it once, and then convert it. Otherwise the two models would "
            f"not share what its `build` makes. Received: `{model.name}`, which is not built"
        )
