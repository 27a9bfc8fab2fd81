"""A head and its cross-entropy, without ever holding the logits."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from slimskip.backends.algorithms.loss import scoring
from slimskip.backends.algorithms.loss.scoring import Reduction
from slimskip.backends.keras.internals import mask_of, set_mask
from slimskip.layers import decoder_checks as checks
from slimskip.layers.checks import Mode, check_layer, mode_property
from slimskip.layers.keras.decoding import heads, inputs, rows
from slimskip.layers.keras.decoding.added_loss import add_loss_of
from slimskip.layers.keras.decoding.loss_requests import request_for
from slimskip.layers.keras.dispatch import backend, keras, runs_lean

_ROWS = "the rows of `features`"


@keras.saving.register_keras_serializable(package="slimskip")
class LinearCrossEntropy(keras.Layer):
    """The sparse cross-entropy of `head(features)`, a few rows of logits at a time.

    Heads are judged as by the torch layer of this name. One that adds a loss also runs whole.

    Args:
        head: maps each row of features to its logits. A `Dense` and a `ReversibleEmbedding` take
            the fastest path. Any other layer is called on chunks of rows, and recomputed. If that
            would change its results, it runs whole, with a warning.
        mode: "fast" takes larger chunks than "lean" on a CPU. "plain" makes all the logits.
        logit_soft_cap: squash the logits into ±cap, as `cap * tanh(logits / cap)`.
    """

    mode = mode_property()

    def __init__(
        self, head: Any, mode: Mode = "lean", *, logit_soft_cap: float | None = None, **kwargs: Any
    ) -> None:
        # The head casts what it takes; the weights of the loss must not be rounded.
        super().__init__(**{"autocast": False, **kwargs})
        check_layer("`head`", head, keras.Layer, optional=False)
        self.head, self.mode = head, mode
        self.logit_soft_cap = checks.check_soft_cap(logit_soft_cap)
        self.supports_masking = True

    def build(self, features_shape: Any) -> None:
        checks.check_features(features_shape)
        if not self.head.built:
            # A `Sequential` would keep to the leading sizes, which a chunk does not have.
            is_model = isinstance(self.head, keras.Model)
            leading = [None if is_model else size for size in features_shape[:-1]]
            like = keras.KerasTensor((*leading, features_shape[-1]), self.head.compute_dtype)
            heads.call_head(self.head, like, None)

    def call(
        self,
        features: Any,
        targets: Any = None,
        *,
        returns: str | Sequence[str] | None = None,
        weights: Any = None,
        mask: Any = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: Reduction = "mean",
        add_loss: bool = False,
        training: bool | None = None,
    ) -> Any:
        """The loss or, without `targets`, the logits.

        Args:
            features: [..., width].
            targets: [...], the class of each row.
            returns: "loss", "logits", "log_probs" or "predictions", or a sequence of these.
            weights: [...], a factor for each row's loss.
            mask: [...], false where a row is left out of the loss. Keras masks count too.
            ignore_index: a target that is left out of the loss.
            label_smoothing: the share of each target that is spread over all classes.
            reduction: "sum"; "mean", the sum divided by the counted rows' weight; or "none".
            add_loss: also hand the loss to `fit`.
        """
        checks.check_features(features.shape)
        leading = tuple(features.shape)[:-1]
        mask = inputs.joint_mask(_ROWS, leading, mask, mask_of(features), mask_of(targets))
        request = request_for(self)
        if request and targets is None:
            again = partial(self.call, features, label_smoothing=label_smoothing, training=training)
            return request.take(again, len(leading), weights, mask, ignore_index)
        names = checks.check_returns(returns, checks.SCORES, has_targets=targets is not None)
        inputs.check_add_loss(add_loss, targets, reduction)
        settings = ignore_index, label_smoothing, reduction
        objective = inputs.objective(_ROWS, leading, targets, weights, mask, settings)
        is_lean = runs_lean(self.mode, "decoder")
        ops, projection = heads.engine(self, None, self.mode if is_lean else "plain", 1, training)
        if projection.linear is not None:
            features = keras.ops.cast(features, self.head.compute_dtype)
        score = backend.uncompiled(scoring.score) if is_lean else scoring.score
        wanted = (*names, "loss") if add_loss else names
        rows.check_rank(self, features, training)
        ask = partial(rows.takes_chunks, self, features, training) if is_lean else None
        results = score(ops, projection, features, wanted, objective, takes_chunks=ask)
        if add_loss:
            add_loss_of(self, results["loss"], is_weighted=weights is not None)
        for name in set(names) - {"loss"}:
            set_mask(results[name], mask)
        return checks.as_requested(results, returns, names)

    def compute_mask(self, features: Any, previous_mask: Any) -> None:
        """`call` sets the masks, since only some of the results have one."""

    def compute_output_spec(self, features: Any, targets: Any = None, **options: Any) -> Any:
        returns = options.get("returns")
        names = checks.check_returns(returns, checks.SCORES, has_targets=targets is not None)
        logits = heads.call_head(self.head, features, None)
        like = heads.an_index() if targets is None else targets
        specs = inputs.score_specs(logits.shape[:-1], logits, like, options.get("reduction"))
        return checks.as_requested(specs, returns, names)

    def get_config(self) -> dict[str, Any]:
        own = {"mode": self.mode, "logit_soft_cap": self.logit_soft_cap}
        return {
            **super().get_config(),
            "head": keras.saving.serialize_keras_object(self.head),
            **own,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "LinearCrossEntropy":
        return cls(**{**config, "head": keras.saving.deserialize_keras_object(config["head"])})
