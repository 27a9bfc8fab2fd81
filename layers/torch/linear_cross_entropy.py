"""A head and its cross-entropy, without ever holding the logits."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from slimskip.backends.algorithms.loss import scoring
from slimskip.backends.algorithms.loss.scoring import Reduction
from slimskip.backends.torch.decoder.ops import TorchDecoderOps
from slimskip.backends.torch.guards import uncompiled, usable_mode
from slimskip.layers import decoder_checks as checks
from slimskip.layers.checks import Mode, check_layer, mode_property
from slimskip.layers.torch import heads
from slimskip.layers.torch.skip_sum import check_tensor


class LinearCrossEntropy(nn.Module):
    """`cross_entropy(head(features), targets)`, a few rows of logits at a time.

    Chunks would change a head that mixes rows, reads a row's position or the number of rows,
    shares a dropout mask between rows, keeps a tensor or updates its own state. A head also runs
    whole if that cannot be ruled out: it has an op that cannot be followed, branches on its
    features' values, or has a backward hook or a gradient of your own.

    A head whose own code ends in a softmax is refused. Where only the values can show that, as
    under `torch.compile`, a one-hot row or a single row of two or three classes passes for logits.

    Args:
        head: maps each row of features to its logits. An `nn.Linear` takes the fastest path. Any
            other module is called on chunks of rows, and recomputed. If that would change its
            results, it runs whole, with a warning.
        mode: "fast" takes larger chunks than "lean" on a CPU. "plain" makes all the logits.
        logit_soft_cap: squash the logits into ±cap, as `cap * tanh(logits / cap)`.
    """

    mode = mode_property()

    def __init__(
        self, head: nn.Module, mode: Mode = "lean", *, logit_soft_cap: float | None = None
    ) -> None:
        super().__init__()
        check_layer("`head`", head, nn.Module, optional=False)
        self.head, self.mode = head, mode
        self.logit_soft_cap = checks.check_soft_cap(logit_soft_cap)

    def extra_repr(self) -> str:
        return f"mode={self.mode!r}"

    def forward(
        self,
        features: Tensor,
        targets: Tensor | None = None,
        *,
        returns: str | Sequence[str] | None = None,
        weights: Tensor | None = None,
        mask: Tensor | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: Reduction = "mean",
    ) -> Any:
        """The loss or, without `targets`, the logits.

        Args:
            features: [..., width].
            targets: [...], the class of each row.
            returns: "loss", "logits", "log_probs" or "predictions", or a sequence of these.
            weights: [...], a factor for each row's loss.
            mask: [...], false where a row is left out of the loss.
            ignore_index: a target that is left out of the loss.
            label_smoothing: the share of each target that is spread over all classes.
            reduction: "sum"; "mean", the sum divided by the counted rows' weight; or "none".
        """
        check_tensor("`features`", features)
        checks.check_features(features.shape)
        names = checks.check_returns(returns, checks.SCORES, has_targets=targets is not None)
        settings = ignore_index, label_smoothing, reduction
        objective = heads.objective(
            "the rows of `features`", features.shape[:-1], targets, weights, mask, settings
        )
        mode = usable_mode(self.mode, "LinearCrossEntropy")
        projection = heads.projection(self.head, self.logit_soft_cap, mode)
        score = scoring.score if mode == "plain" else uncompiled(scoring.score)
        ops = TorchDecoderOps(None, self.head, mode, 1)
        ask = None if mode == "plain" else partial(heads.takes_chunks, self.head, features)
        results = score(ops, projection, features, names, objective, takes_chunks=ask)
        return checks.as_requested(results, returns, names)
