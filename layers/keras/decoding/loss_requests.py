"""How `ChunkedModel` hands a batch's targets to the layer that would otherwise make its logits."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from slimskip.backends.algorithms.loss.scoring import spread
from slimskip.backends.keras.internals import set_mask
from slimskip.layers.keras.decoding import inputs
from slimskip.layers.keras.dispatch import keras

_state = threading.local()


@dataclass
class LossRequest:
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
def requesting(request: LossRequest) -> Iterator[None]:
    outer, _state.request = getattr(_state, "request", None), request
    try:
        yield
    finally:
        _state.request = outer


def request_for(layer: Any) -> LossRequest | None:
    request: LossRequest | None = getattr(_state, "request", None)
    return request if request and request.layer is layer else None
