"""An output that is not made: its features, and what a loss or a metric asks of its rows.

A linear head and its cross-entropy take the fused pass. In any other case the head's own ops, and
Keras's own function for the loss or the metric, run on each chunk, and backward runs them again.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from slimskip.backends.algorithms.loss import scoring
from slimskip.backends.algorithms.loss.scoring import Objective, Projection
from slimskip.backends.frameworks import dtype_name
from slimskip.backends.keras.internals import mask_of, set_mask
from slimskip.conversion.keras.heads.capture import Stopped
from slimskip.conversion.keras.heads.linear import Linear, as_linear, value_of
from slimskip.conversion.keras.heads.search import Head, RowOp
from slimskip.layers.keras.decoding import inputs
from slimskip.layers.keras.decoding.compiled import KnownLoss
from slimskip.layers.keras.dispatch import backend, keras

# The keys of a loss's config that the fused pass allows for.
_KNOWN_OPTIONS = {
    *("name", "dtype", "fn", "reduction", "axis"),
    *("from_logits", "ignore_class", "label_smoothing"),
}


class DeferredLogits:
    """Stands for an output of the model.

    Args:
        empty: the output as the model made it for no samples, which shows its dtype and its mask.
    """

    def __init__(self, head: Head, stopped: Stopped, empty: Any, mode: str, training: bool) -> None:
        assert backend.decoder is not None
        self.head, self._stopped, self._mode, self._training = head, stopped, mode, training
        self._ops = backend.decoder(None, head.layer, mode, 1, training)[0]
        features = stopped.features
        for op in head.ops:
            features = features[op.operands[0]] if op.kind == "slice" else features
        self.features, self.dtype = features, empty.dtype
        self.shape = features.shape[:-1] + empty.shape[-1:]
        self._predictions: Any = None
        set_mask(self, mask_of(empty))

    def whole(self) -> Any:
        """The very tensor that the model would have made."""
        x = self._stopped.features
        for op in self.head.ops:
            x = self._apply(op, x)
        set_mask(x, mask_of(self))
        return x

    def loss(self, criterion: Any, y_true: Any, sample_weight: Any, predicts: bool) -> Any:
        """`criterion(y_true, logits, sample_weight)`, for a sparse cross-entropy.

        `predicts`: also note the likeliest classes, if that saves an accuracy a pass of its own.
        """
        if (labels := self._one_for_each_row(y_true)) is None:
            return criterion(y_true, self.whole(), sample_weight)
        options, targets = criterion.get_config(), inputs.integers(labels)
        ignored, mask = options.get("ignore_class"), mask_of(self)
        counted = keras.ops.ones_like(targets, "bool") if ignored is None else targets != ignored
        if ignored is not None:
            mask = counted if mask is None else mask & counted

        def reduce(losses: Any) -> Any:
            set_mask(losses, mask)
            known = KnownLoss(criterion.name, criterion.reduction, criterion.dtype)
            return known(labels, losses, sample_weight)

        if not self._is_fusable(criterion, options):
            return reduce(self._by_rows(partial(_unreduced, criterion), labels))
        smoothing = options.get("label_smoothing", 0.0)
        objective = Objective(targets, counted, None, ignored, smoothing, "none")
        if criterion.reduction in (None, "none"):
            return reduce(self._fused(objective, None, predicts))
        # Keras's reduction is linear, so its gradient is the factor of each token's loss. Given
        # those in advance, the fused pass makes each chunk of logits only once.
        assert backend.compiled_heads is not None
        zeros = keras.ops.zeros(keras.ops.shape(self.features)[:-1], criterion.dtype)
        factors = backend.compiled_heads.gradient_at(reduce, zeros)
        return keras.ops.cast(self._fused(objective, factors, predicts), criterion.dtype)

    def metric(self, function: Callable[..., Any], y_true: Any, **options: Any) -> Any:
        """`function(y_true, logits, **options)`, which gives one value for each row."""
        if (labels := self._one_for_each_row(y_true)) is None:
            return function(y_true, self.whole(), **options)
        if function is keras.metrics.sparse_categorical_accuracy and self._predictions is not None:
            # Keras compares the classes in the dtype of the logits.
            pair = (keras.ops.cast(x, dtype_name(self)) for x in (labels, self._predictions))
            return keras.ops.cast(keras.ops.equal(*pair), keras.config.floatx())
        with self._ops.without_gradients():
            values = self._by_rows(partial(function, **options), labels)
        if (ignored := options.get("ignore_class")) is not None:
            set_mask(values, inputs.integers(labels) != ignored)
        return values

    @cached_property
    def _linear(self) -> Linear | None:
        return as_linear(self.head)

    def _one_for_each_row(self, y_true: Any) -> Any:
        """The labels in the rows' shape, or None if they have another, which Keras will refuse."""
        labels = keras.ops.convert_to_tensor(y_true)
        if len(labels.shape) == len(self.shape) and labels.shape[-1] == 1:
            labels = labels[..., 0]
        return labels if labels.shape.is_compatible_with(self.shape[:-1]) else None

    def _is_fusable(self, criterion: Any, options: dict[str, Any]) -> bool:
        """Whether Keras would take the cross-entropy of a linear head's logits.

        It finds the logits behind a softmax only if it gets that very tensor. Otherwise it clips
        the probabilities, which changes the loss of an unlikely class by far more than rounding.
        """
        is_usual = options.keys() <= _KNOWN_OPTIONS and criterion.dtype in ("float32", "float64")
        if not is_usual or self._linear is None:
            return False
        if not self._linear.has_softmax:
            return bool(options.get("from_logits"))
        return (
            self._linear.ends_in_softmax
            and dtype_name(self) == criterion.dtype
            and options.get("ignore_class") is None
            and not options.get("label_smoothing")
        )

    def _fused(self, objective: Objective, factors: Any, predicts: bool) -> Any:
        """Each token's loss or, given their `factors`, the sum."""
        ops, linear, classes = self._ops, self._linear, self.head.classes
        assert linear is not None and backend.compiled_heads is not None
        fault = scoring.check_targets(ops, objective, classes)
        features = keras.ops.cast(self.features, self._stopped.dtype or dtype_name(self))
        loss, self._predictions = backend.compiled_heads.losses_and_predictions(
            features,
            linear.weights,
            ops.where(objective.targets < classes, objective.marked_targets(ops), -1),
            None if factors is None else ops.cast(factors, ops.widen(features[..., 0])),
            objective.smoothing,
            linear.cap,
            training=self._training,
            is_fast=self._mode == "fast",
            predicts=predicts,
        )
        return loss + ops.cast(fault, loss)

    def _by_rows(self, function: Callable[[Any, Any], Any], labels: Any) -> Any:
        """`function(labels, logits)`, a chunk at a time."""

        def on_chunk(x: Any, labels: Any) -> Any:
            for op in self.head.ops:
                # The features are sliced already, but a slice also hides a softmax from Keras.
                x = x[:] if op.kind == "slice" else self._apply(op, x)
            return function(labels, x)

        # The head runs inside the objective, so that nothing comes between it and `function`.
        every = keras.ops.ones_like(labels, "bool")
        objective = Objective(labels, every, None, None, 0.0, "none", on_chunk)
        arguments = Projection(lambda features: features), self.features, ["loss"], objective
        return scoring.score(self._ops, *arguments, takes_chunks=lambda: True)["loss"]

    def _apply(self, op: RowOp, x: Any) -> Any:
        if op.kind != "layer":
            return op.operation(x, *map(self._operand, op.operands))
        if isinstance(op.operation, keras.layers.TimeDistributed) and len(x.shape) == 2:
            return self._stopped.product(x[:, None])[:, 0]
        return self._stopped.product(x)

    def _operand(self, given: Any) -> Any:
        """A weight in the result's dtype, to which its layer's autocast would have rounded it."""
        is_weight = isinstance(given, keras.Variable)
        return keras.ops.cast(value_of(given), dtype_name(self)) if is_weight else given


def _unreduced(criterion: Any, labels: Any, outputs: Any) -> Any:
    return criterion.call(*(keras.ops.cast(x, criterion.dtype) for x in (labels, outputs)))
