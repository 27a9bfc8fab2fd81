"""How `ChunkedModel` hands a batch's targets to the layer that would otherwise make its logits,
and what a layer misses in any other model.
"""

import contextlib
import inspect
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from slimskip.backends.algorithms.loss.scoring import spread
from slimskip.backends.frameworks import warn
from slimskip.backends.keras.internals import compile_config, set_mask
from slimskip.layers.keras.decoding import inputs
from slimskip.layers.keras.dispatch import backend, keras

ACCURACIES = ("accuracy", "acc", "sparse_categorical_accuracy")
_state = threading.local()


@dataclass
class Lesson:
    """`criterion` is the `SparseCategoricalCrossentropy` whose value `loss` will hold."""

    layer: Any
    targets: Any
    sample_weight: Any
    criterion: Any
    wants_predictions: bool
    loss: Any = None

    def take(
        self, call: Callable[..., Any], rank: int, weights: Any, mask: Any, ignore_index: int
    ) -> Any:
        """Run `call` for the loss, and return its predictions. They have `rank` axes."""
        ops, targets = keras.ops, inputs.integers(self.targets)
        if len(targets.shape) == rank + 1 and targets.shape[-1] == 1:
            targets = targets[..., 0]
        ignored = self.criterion.get_config()["ignore_class"]
        ignore_index = ignore_index if ignored is None else ignored
        counted = inputs.joint_mask("`y`", targets.shape, targets != ignore_index, mask)
        scales = flags = ops.cast(counted, self.criterion.dtype)
        for factor in (x for x in (weights, self.sample_weight) if x is not None):
            factor = ops.cast(factor, self.criterion.dtype)
            scales = scales * spread(factor[..., 0] if len(factor.shape) > rank else factor, scales)
        if self.criterion.reduction != "sum":
            by_weight = self.criterion.reduction == "mean_with_sample_weight"
            scales = ops.divide_no_nan(scales, ops.sum(scales if by_weight else flags))
        returns = ("loss", "predictions")[: 1 + self.wants_predictions]
        options = {"mask": counted, "ignore_index": ignore_index, "reduction": "sum"}
        self.loss, *found = call(targets=targets, weights=scales, returns=returns, **options)
        predictions = found[0] if found else ops.zeros_like(targets)
        set_mask(predictions, counted)
        return predictions


@contextlib.contextmanager
def teaching(lesson: Lesson) -> Iterator[None]:
    outer, _state.lesson = getattr(_state, "lesson", None), lesson
    try:
        yield
    finally:
        _state.lesson = outer


def lesson_for(layer: Any) -> Lesson | None:
    lesson: Lesson | None = getattr(_state, "lesson", None)
    return lesson if lesson and lesson.layer is layer else None


def add_loss_of(layer: Any, loss: Any, returns: Collection[str]) -> None:
    layer.add_loss(loss)
    if not backend.exporting():
        backend.uncompiled(_warn_of_what_fit_misses)(layer, returns)


def _warn_of_what_fit_misses(layer: Any, returns: Collection[str]) -> None:
    model, sample_weight = _running_step()
    if model is None:
        return
    advice = "End a `ChunkedModel` in its logits"
    if sample_weight is not None and type(model).compute_loss is keras.Model.compute_loss:
        warn(
            f"`sample_weight` does not reach the loss that `{layer.name}` adds with add_loss=True. "
            f"{advice}, or give it `weights=`."
        )
    options = compile_config(model).config
    metrics = keras.tree.flatten([options.get("metrics"), options.get("weighted_metrics")])
    # By the shapes, Keras picks an accuracy that takes the model's output for the classes' scores.
    guesses = any(isinstance(metric, str) and metric in ACCURACIES for metric in metrics)
    if guesses and not {"logits", "log_probs"} & set(returns):
        warn(
            f"Keras's accuracy needs logits, and is wrong for the results of `{layer.name}`. "
            f'{advice}, or use `keras.metrics.Accuracy()` on returns="predictions".'
        )


def _running_step() -> tuple[Any, Any]:
    """The model and `sample_weight` of Keras's own step, which it shows to no layer."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        is_step = frame.f_code.co_name in ("train_step", "test_step")
        if is_step and frame.f_globals.get("__name__", "").startswith("keras."):
            return frame.f_locals.get("self"), frame.f_locals.get("sample_weight")
    return None, None
