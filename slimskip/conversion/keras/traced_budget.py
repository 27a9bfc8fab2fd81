"""Keeping a budget in Keras's training step, where the backend traces that step."""

from collections.abc import Callable, Iterator
from typing import Any

from slimskip.backends.algorithms.planning.planner import MOST_PLANS
from slimskip.layers.keras.dispatch import keras


def trace_for_each_shape(model: Any, make: Callable[[], object]) -> None:
    """`make()` gives the model a new `train_function`, which we replace by one for each shape.

    A single one would trace its second shape for any size, and a plan needs the sizes. Once there
    are many shapes, the new ones share a function after all.
    """
    functions: dict[object, Any] = {}

    def train_function(batches: Iterator[Any]) -> Any:
        data = next(batches)
        key: object = repr([getattr(x, "shape", None) for x in keras.tree.flatten(data)])
        key = key if key in functions or len(functions) < MOST_PLANS else None
        if key not in functions:
            present = model.train_function
            make()
            functions[key], model.train_function = model.train_function, present
        return functions[key](iter([data]))

    model.train_function = train_function
