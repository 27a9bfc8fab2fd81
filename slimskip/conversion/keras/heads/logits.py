"""An output that is not made: its features, and what a loss or a metric asks of its rows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from slimskip.backends.algorithms.loss import scoring
from slimskip.backends.algorithms.loss.cross_entropy import Head as Weights
from slimskip.backends.algorithms.loss.scoring import Objective, Projection
from slimskip.backends.frameworks import dtype_name
from slimskip.backends.keras.internals import mask_of, set_mask
from slimskip.backends.keras.scope import stored_value
from slimskip.conversion.keras.heads.capture import Stopped
from slimskip.conversion.keras.heads.search import Head, RowOp
from slimskip.layers.keras.decoding import heads, inputs
from slimskip.layers.keras.decoding.compiled import KnownLoss
from slimskip.layers.keras.dispatch import backend, keras

# Of a loss's config. With any other option, the loss's own code runs on each chunk.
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
        self.head, self._stopped, self._mode, self._training = head, stopped, mode, training
        features = stopped.features
        for op in head.ops:
            features = features[op.operands[0]] if op.kind == "slice" else features
        self.features, self.dtype = features, empty.dtype
        self.shape = features.shape[:-1] + empty.shape[-1:]
        set_mask(self, mask_of(empty))

    def whole(self) -> Any:
        """The very tensor that the model would have made."""
        x = self._stopped.features
        for op in self.head.ops:
            x = self._apply(op, x)
        set_mask(x, mask_of(self))
        return x

    def loss(self, criterion: Any, y_true: Any, sample_weight: Any) -> Any:
        """`criterion(y_true, logits, sample_weight)`, for a sparse cross-entropy."""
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

        linear, is_softmax = self._as_linear()
        if linear is None or not self._is_of_logits(criterion, options, is_softmax):
            return reduce(self._by_rows(partial(_unreduced, criterion), labels))
        settings = ignored, options.get("label_smoothing", 0.0)
        if criterion.reduction in (None, "none"):
            objective = Objective(targets, counted, None, *settings, "none")
            return reduce(self._score(linear, "loss", objective))
        # Keras's reduction is linear, so its gradient is the factor of each token's loss. Given
        # those in advance, the fused pass makes each chunk of logits only once.
        zeros = keras.ops.zeros(keras.ops.shape(self.features)[:-1], criterion.dtype)
        assert backend.compiled_heads is not None
        factors = backend.compiled_heads.gradient_at(reduce, zeros)
        objective = Objective(targets, counted, factors, *settings, "sum")
        return keras.ops.cast(self._score(linear, "loss", objective), criterion.dtype)

    def metric(self, function: Callable[..., Any], y_true: Any, **options: Any) -> Any:
        """`function(y_true, logits, **options)`, which gives one value for each row."""
        if (labels := self._one_for_each_row(y_true)) is None:
            return function(y_true, self.whole(), **options)
        linear, _ = self._as_linear()
        with self._ops().without_gradients():
            if function is keras.metrics.sparse_categorical_accuracy and linear is not None:
                pair = labels, self._score(linear, "predictions", None)
                # Keras compares the classes in the dtype of the logits.
                hits = keras.ops.equal(*(keras.ops.cast(x, dtype_name(self)) for x in pair))
                return keras.ops.cast(hits, keras.config.floatx())
            values = self._by_rows(partial(function, **options), labels)
        if (ignored := options.get("ignore_class")) is not None:
            set_mask(values, inputs.integers(labels) != ignored)
        return values

    def _one_for_each_row(self, y_true: Any) -> Any:
        """The labels in the rows' shape, or None if Keras is to complain about them."""
        labels, leading = keras.ops.convert_to_tensor(y_true), self.shape[:-1]
        if len(labels.shape) == len(self.shape) and labels.shape[-1] == 1:
            labels = labels[..., 0]
        return labels if labels.shape.is_compatible_with(leading) else None

    def _is_of_logits(self, criterion: Any, options: dict[str, Any], is_softmax: bool) -> bool:
        """Whether Keras would take the cross-entropy of the logits, as the fused pass does.

        It finds the logits behind a softmax only if it gets that very tensor. Otherwise it clips
        the probabilities, which changes the loss of an unlikely class by far more than rounding.
        """
        if options.keys() - _KNOWN_OPTIONS or criterion.dtype not in ("float32", "float64"):
            return False
        if not is_softmax:
            return bool(options.get("from_logits"))
        return (
            self._kinds()[-1] == "softmax"
            and dtype_name(self) == criterion.dtype
            and options.get("ignore_class") is None
            and not options.get("label_smoothing")
        )

    def _by_rows(self, function: Callable[[Any, Any], Any], labels: Any) -> Any:
        """`function(labels, logits)` on each chunk, which backward runs again."""

        def on_chunk(features: Any, labels: Any) -> Any:
            return function(labels, self._logits_of(features))

        every = keras.ops.ones_like(labels, "bool")
        objective = Objective(labels, every, None, None, 0.0, "none", on_chunk)
        return self._score(Projection(lambda features: features), "loss", objective)

    def _logits_of(self, x: Any) -> Any:
        """For some rows of `self.features`."""
        for op in self.head.ops:
            # The features are sliced already, but a slice also hides a softmax from Keras.
            x = x[:] if op.kind == "slice" else self._apply(op, x)
        return x

    def _score(self, projection: Projection, name: str, objective: Objective | None) -> Any:
        x = self.features
        if projection.linear is not None:
            x = keras.ops.cast(x, self._stopped.dtype or dtype_name(self))
        found = scoring.score(
            self._ops(), projection, x, [name], objective, takes_chunks=lambda: True
        )
        return found[name]

    def _ops(self) -> Any:
        assert backend.decoder is not None
        return backend.decoder(None, self.head.layer, self._mode, 1, self._training)[0]

    def _apply(self, op: RowOp, x: Any) -> Any:
        if op.kind == "layer":
            needs_steps = isinstance(op.operation, keras.layers.TimeDistributed) and x.ndim == 2
            return (
                self._stopped.product(x[:, None])[:, 0] if needs_steps else self._stopped.product(x)
            )
        # A layer's autocast would round a weight to the dtype of the result.
        cast = partial(keras.ops.cast, dtype=dtype_name(self))
        return op.operation(
            x, *(cast(o) if isinstance(o, keras.Variable) else o for o in op.operands)
        )

    def _kinds(self) -> list[str]:
        return [op.kind for op in _spelled_out(self.head.ops)]

    def _as_linear(self) -> tuple[Projection | None, bool]:
        """The head as the fused pass takes it, if it can, and whether a softmax follows that."""
        product, *rest = (
            op for op in _spelled_out(self.head.ops) if op.kind not in ("cast", "slice")
        )
        if product.kind == "matmul":
            weight, bias = keras.ops.transpose(_value(product.operands[0])), None
        elif product.operation.quantization_mode:
            return None, False
        else:
            weight, bias = heads.weights_of(product.operation)
            if not self.head.trains_weights:
                weight = keras.ops.stop_gradient(weight)
        while rest and rest[0].kind == "add" and _is_bias(rest[0].operands[0], self.shape[-1]):
            more = _value(rest.pop(0).operands[0])
            bias = more if bias is None else keras.ops.add(bias, more)
        cap = _soft_cap(rest[:3])
        after = [op.kind for op in (rest if cap is None else rest[3:])]
        if after not in ([], ["softmax"]):
            return None, False
        return Projection(self._logits_of, Weights(weight, bias), cap), bool(after)


def _spelled_out(ops: Sequence[RowOp]) -> list[RowOp]:
    """`ops`, with what a layer does after its product as ops of their own."""
    first, *rest = ops
    layer, own = first.operation, []
    if first.kind != "layer":
        return list(ops)
    if isinstance(layer, keras.layers.TimeDistributed):
        layer, rest = layer.layer, [RowOp("cast", None), *rest]  # it stacks its results anew
    if (cap := getattr(layer, "logit_soft_cap", None)) is not None:
        own = [RowOp("divide", None, (cap,)), RowOp("tanh", None), RowOp("multiply", None, (cap,))]
    if (activation := getattr(layer, "activation", None)) not in (None, keras.activations.linear):
        own = [RowOp(activation.__name__, None)]
    return [RowOp("layer", layer), *own, *rest]


def _soft_cap(ops: Sequence[RowOp]) -> float | None:
    """The `cap` of `tanh(x / cap) * cap`."""
    if [op.kind for op in ops] != ["divide", "tanh", "multiply"]:
        return None
    (divisor,), _, (factor,) = (op.operands for op in ops)
    are_numbers = not any(isinstance(each, keras.Variable) for each in (divisor, factor))
    return float(divisor) if are_numbers and divisor == factor and divisor > 0 else None


def _is_bias(operand: Any, classes: int) -> bool:
    return isinstance(operand, keras.Variable) and operand.shape[0] == classes


def _value(variable: Any) -> Any:
    value = backend.as_tensor(stored_value(variable))
    return value if variable.trainable else keras.ops.stop_gradient(value)


def _unreduced(criterion: Any, labels: Any, outputs: Any) -> Any:
    return criterion.call(*(keras.ops.cast(x, criterion.dtype) for x in (labels, outputs)))
