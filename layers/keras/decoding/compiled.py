"""What is given to a model's `compile`, for code that works out a loss or a metric on its own."""

from typing import Any

from slimskip.layers.keras.dispatch import keras

ACCURACIES = ("accuracy", "acc", "sparse_categorical_accuracy")


class KnownLoss(keras.losses.Loss):
    """Takes losses as its `y_pred`. Keras then masks, weighs and reduces them as usual."""

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return y_pred


def for_each_output(model: Any, given: Any, outputs: Any) -> list[list[Any]]:
    """Which of the `given` losses or metrics `compile` applies to each of the flattened outputs."""
    paths = [path for path, _ in keras.tree.flatten_with_path(outputs)]
    if len(paths) == 1:
        paths = [()]
    elif isinstance(given, dict) and not isinstance(outputs, dict):
        names = getattr(model, "output_names", None) or [None] * len(paths)
        paths = [(name,) for name in names]
    elif isinstance(outputs, dict) and not isinstance(given, dict):
        paths = [(place,) for place in range(len(paths))]
    return [[x for x in keras.tree.flatten(_at(given, path)) if x is not None] for path in paths]


def _at(nest: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        if keras.tree.is_nested(nest):
            nest = (nest if isinstance(nest, dict) else dict(enumerate(nest))).get(key)
    return nest
