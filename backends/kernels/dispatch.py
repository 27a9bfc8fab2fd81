"""The loss and the gated sum: reaching their kernels, and their first-use trials, in any framework.

Triton is loaded only once a kernel is to run.
"""

from collections.abc import Callable, Sequence
from typing import Any

from slimskip.backends.kernels.launch import Runner
from slimskip.backends.kernels.selection import Sample
from slimskip.backends.protocol import Tensor

# `ChunkOps.softmax_loss`, in a framework's own ops.
SoftmaxLoss = Callable[[Tensor, Tensor, Any, float], tuple[Tensor, Any]]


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


def loss_trial(
    fallback: SoftmaxLoss,
    padded_rows: Callable[[list[int], Tensor], tuple[Tensor, Tensor]],
    runner: Runner | None,
    sample: Sample,
) -> list[Tensor]:
    """A vocabulary within one block and one of several, each with a row of padding.

    `padded_rows(targets, scales)` makes the targets a tensor, and zeroes the padding's scale.
    """
    results: list[Tensor] = []
    for classes, smoothing in ((37, 0.0), (4200, 0.1)):
        logits = sample((3, classes)) * 4
        targets, scales = padded_rows([classes - 1, -1, 0], sample((3,), "float32"))
        results += softmax_loss(runner, fallback, logits, targets, scales, smoothing)
    return results


def gate_trial(
    add_scaled: Callable[..., Tensor],
    gate_gradients: Callable[..., Sequence[Tensor]],
    runner: Runner | None,
    sample: Sample,
) -> list[Tensor]:
    """An odd length within one block, and an aligned one of several."""
    results: list[Tensor] = []
    for count in (37, 9000):
        total, term, gate = sample((count,)), sample((count,)), sample((1,), "float32")[0]
        results += [
            add_scaled(runner, total, term, gate),
            *gate_gradients(runner, term, term, gate),
        ]
    return results
