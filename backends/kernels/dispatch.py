"""The loss and the gated sum: reaching their kernels, and their first-use trials, in any framework.

Triton is loaded only once a kernel is to run.
"""

from collections.abc import Callable, Sequence
from typing import Any

from slimskip.backends.kernels.runtime.launch import Runner
from slimskip.backends.kernels.runtime.selection import Sample, trial_rows
from slimskip.backends.protocols.dense import Tensor

# `ChunkOps.softmax_loss`, in a framework's own ops.
SoftmaxLoss = Callable[[Tensor, Tensor, Any, float], tuple[Tensor, Any]]
_TRIAL_CLASSES = 9000  # more than two of the kernel's largest blocks


def softmax_loss(
    runner: Runner | None,
    fallback: SoftmaxLoss,
    logits: Tensor,
    targets: Tensor,
    scales: Tensor | None,
    smoothing: float,
) -> tuple[Tensor, Tensor | None]:
    if runner is None or 0 in tuple(logits.shape):
        return fallback(logits, targets, scales, smoothing)
    from slimskip.backends.kernels import cross_entropy

    return cross_entropy.softmax_loss(runner, logits, targets, scales, smoothing)


def loss_variant(classes: int, scales: Tensor | None, smoothing: float) -> tuple[Any, ...]:
    """The options of `loss_trial`: a vocabulary of modest size that picks the same kernel."""
    return min(classes, _TRIAL_CLASSES + classes % 8), scales is not None, smoothing > 0


def loss_trial(
    fallback: SoftmaxLoss,
    padded_rows: Callable[[list[int], Tensor], tuple[Tensor, Tensor]],
    runner: Runner | None,
    sample: Sample,
    classes: int = _TRIAL_CLASSES,
    with_gradient: bool = True,
    smoothed: bool = False,
) -> list[Tensor]:
    """`padded_rows(targets, scales)` makes the targets a tensor, and zeroes the padding's scale."""
    logits = sample((3, classes)) * 4
    targets, scales = padded_rows([classes - 1, -1, 0], sample((3,), "float32"))
    settings = (scales if with_gradient else None, 0.1 if smoothed else 0.0)
    results = softmax_loss(runner, fallback, logits, targets, *settings)
    return [each for each in results if each is not None]


def gate_trial(
    add_scaled: Callable[..., Tensor],
    gate_gradients: Callable[..., Sequence[Tensor]],
    runner: Runner | None,
    sample: Sample,
) -> list[Tensor]:
    """Both variants: an odd length, and an aligned one. Each spans many blocks."""
    results: list[Tensor] = []
    for count in (600 * trial_rows() + 37, 600 * trial_rows()):
        total, term, gate = sample((count,)), sample((count,)), sample((1,), "float32")[0]
        results += [
            add_scaled(runner, total, term, gate),
            *gate_gradients(runner, term, term, gate),
        ]
    return results
