"""The loss and the gated sum: reaching their kernels, and their first-use trials, in any framework.

Triton is loaded only once a kernel is to run.
"""

from collections.abc import Callable, Sequence
from typing import Any

from slimskip.backends.kernels.runtime.launch import Runner
from slimskip.backends.kernels.runtime.selection import Sample, trial_rows
from slimskip.backends.protocols.types import Tensor

_TRIAL_CLASSES = 9000  # more than two of the kernel's largest blocks


class SoftmaxLoss:
    """`ChunkOps.softmax_loss`: by the kernel where it can run, and else by `fallback`.

    `padded_rows(targets, scales)` makes a trial's targets a tensor, and zeroes the padding's scale.
    """

    def __init__(self, family: Any, fallback: Callable[..., Any], padded_rows: Callable[..., Any]):
        self.family, self._fallback, self._padded_rows = family(self._trial), fallback, padded_rows

    def __call__(self, logits: Tensor, targets: Tensor, scales: Tensor, smoothing: float) -> Any:
        # For the trial, a vocabulary of modest size that picks the same kernel.
        classes = min(logits.shape[1], _TRIAL_CLASSES + logits.shape[1] % 8)
        runner = self.family.runner(logits, classes, scales is not None, smoothing > 0)
        return self._run(runner, logits, targets, scales, smoothing)

    def _run(self, runner: Runner | None, logits: Tensor, *others: Any) -> Any:
        if runner is None or 0 in tuple(logits.shape):
            return self._fallback(logits, *others)
        from slimskip.backends.kernels import cross_entropy

        return cross_entropy.softmax_loss(runner, logits, *others)

    def _trial(self, runner: Runner | None, sample: Sample, *options: Any) -> list[Tensor]:
        classes, with_gradient, smoothed = options or (_TRIAL_CLASSES, True, False)
        logits = sample((3, classes)) * 4
        targets, scales = self._padded_rows([classes - 1, -1, 0], sample((3,), "float32"))
        settings = (scales if with_gradient else None, 0.1 if smoothed else 0.0)
        return [each for each in self._run(runner, logits, targets, *settings) if each is not None]


def gate_trial(
    add_scaled: Callable[..., Tensor],
    gate_gradients: Callable[..., Sequence[Tensor]],
    runner: Runner | None,
    sample: Sample,
) -> list[Tensor]:
    """Runs both compiled variants, on an odd length and on an aligned one of many blocks."""
    results: list[Tensor] = []
    for count in (600 * trial_rows() + 37, 600 * trial_rows()):
        total, term, gate = sample((count,)), sample((count,)), sample((1,), "float32")[0]
        results += [
            add_scaled(runner, total, term, gate),
            *gate_gradients(runner, term, term, gate),
        ]
    return results
