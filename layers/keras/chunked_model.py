"""A Functional model that predicts logits, and is trained and evaluated without making them."""

import contextlib
from typing import Any

from slimskip.backends.algorithms.loss.scoring import spread
from slimskip.backends.keras import internals
from slimskip.layers.keras.decoder import Decoder
from slimskip.layers.keras.decoding import loss_requests
from slimskip.layers.keras.decoding.compiled import ACCURACIES, KnownLoss
from slimskip.layers.keras.decoding.heads import ends_in_softmax
from slimskip.layers.keras.dispatch import keras, supports
from slimskip.layers.keras.linear_cross_entropy import LinearCrossEntropy


@keras.saving.register_keras_serializable(package="slimskip")
class ChunkedModel(internals.functional_class()):  # type: ignore[misc]
    """Use it in place of `keras.Model(inputs, outputs)`.

    `outputs` must be the logits of a `LinearCrossEntropy` or a `Decoder` that is called without
    targets. In `fit` and `evaluate`, that layer gets `y` and `sample_weight`.
    """

    # With no other signature does every version of Keras save and load a subclass as a graph.
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        last = self.operations[-1]
        calls = [n for nodes in internals.nodes_by_depth(self).values() for n in nodes]
        options = [node.arguments.kwargs for node in calls if node.operation is last]
        is_plain_call = [
            (x.get("targets") is None, x.get("returns") or "logits") for x in options
        ] == [(True, "logits")]
        is_ours = (
            isinstance(last, LinearCrossEntropy | Decoder) and getattr(last, "loss", None) is None
        )
        if not (is_ours and is_plain_call and len(self.outputs) == 1 and self.outputs[0].shape):
            raise ValueError(
                "A ChunkedModel must end in one call of a LinearCrossEntropy or a Decoder, which "
                "gets no targets and gives the logits of a cross-entropy. "
                f"Received: outputs={self.outputs}, from `{last.name}`"
            )

    def compile(self, optimizer: Any = "rmsprop", loss: Any = None, **options: Any) -> None:
        """As usual, with a sparse categorical cross-entropy (the default) and accuracies."""
        loss = self._checked(loss, options.get("loss_weights"))
        for name in ("metrics", "weighted_metrics") if supports("decoder") else ():
            if options.get(name) is not None:
                options[name] = list(map(_on_predictions, keras.tree.flatten(options[name])))
        self._wants_predictions = bool(options.get("metrics") or options.get("weighted_metrics"))
        super().compile(optimizer, loss, **options)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Keras's own gives up on a class that has its own `compile`."""
        self.compile(**keras.saving.deserialize_keras_object(config))
        self.optimizer.build(self.trainable_variables)

    def _checked(self, loss: Any, loss_weights: Any) -> Any:
        kind = keras.losses.SparseCategoricalCrossentropy
        from_logits = not ends_in_softmax(self.operations[-1].head)
        if loss is None or loss == "sparse_categorical_crossentropy":
            loss = kind(from_logits=from_logits and loss is None, dtype=self.variable_dtype)
        config = loss.get_config() if type(loss) is kind else {}
        fits = config.get("from_logits") == from_logits and config.get("axis", -1) == -1
        if not fits or config["reduction"] in (None, "none") or loss_weights is not None:
            raise ValueError(
                f"A ChunkedModel needs `SparseCategoricalCrossentropy(from_logits={from_logits})` "
                f"with a reduction, and no `loss_weights`. Received: loss={config or loss!r}"
            )
        return loss

    def train_step(self, *given: Any) -> Any:
        with self._requesting(given[-1]):
            return super().train_step(*given)

    def test_step(self, *given: Any) -> Any:
        with self._requesting(given[-1]):
            return super().test_step(*given)

    def _requesting(self, data: Any) -> contextlib.AbstractContextManager[None]:
        if not supports("decoder"):
            return contextlib.nullcontext()
        _, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        if y is None:
            raise ValueError("A ChunkedModel needs its targets as `y`. Received: y=None")
        given = (
            _only("y", y),
            _only("sample_weight", sample_weight),
            self.loss,
            self._wants_predictions,
        )
        return loss_requests.requesting(loss_requests.LossRequest(self.operations[-1], *given))

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Any:
        request = loss_requests.request_for(self.operations[-1])
        if request is None:
            return super().compute_loss(x, y, y_pred, sample_weight, training)
        terms = [(self.loss.reduction, request.loss), *(("mean", term) for term in self.losses)]
        values = ((how, keras.ops.reshape(keras.ops.sum(term), [1])) for how, term in terms)
        return sum(KnownLoss("known", how, dtype=self.loss.dtype)(x, x) for how, x in values)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        if supports("decoder") and loss_requests.request_for(self.operations[-1]) is None:
            y_pred = keras.tree.map_structure(lambda x: keras.ops.argmax(x, -1), y_pred)
        if supports("decoder") and sample_weight is not None:  # one a row, as the loss takes it
            like = _only("y_pred", y_pred)
            sample_weight = keras.tree.map_structure(lambda w: spread(w, like), sample_weight)
        return super().compute_metrics(x, y, y_pred, sample_weight)


def _only(name: str, nest: Any) -> Any:
    """The model's one output may be in a list or a dict, and then so is its data."""
    leaves = keras.tree.flatten(nest)
    if len(leaves) != 1:
        raise ValueError(
            f"A ChunkedModel has one output, so `{name}` must be one array. "
            f"Received: {len(leaves)} of them"
        )
    return leaves[0]


def _on_predictions(metric: Any) -> Any:
    if type(metric) is keras.metrics.Accuracy:
        return metric
    if type(metric) is keras.metrics.SparseCategoricalAccuracy:
        return keras.metrics.Accuracy(metric.name, metric.dtype)
    if isinstance(metric, str) and metric in ACCURACIES:
        return keras.metrics.Accuracy(metric)
    raise ValueError(
        'A ChunkedModel makes no logits for its metrics, so it takes only "accuracy". '
        f"Received: {metric!r}"
    )
