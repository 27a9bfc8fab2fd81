"""How much memory a head takes, whole and in chunks."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from slimskip.backends.algorithms.planning import fit
from slimskip.backends.frameworks import dtype_name
from slimskip.conversion.keras.heads.logits import DeferredLogits
from slimskip.layers.keras.dispatch import backend

DEFAULT_BATCH = 32  # of `fit`
_LIKELY_LENGTH = 256
_FEWEST_CLASSES, _FEWEST_CHUNKS = 64, 2
LOSS_COPIES = 3  # a loss holds logits, their softmax and their gradient at once
_CHUNK_COPIES = 6  # measured eagerly and in a graph; XLA takes half as many
_ITEM_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}


class HeadBytes(NamedTuple):
    """What heads and their losses take, between the two passes of the rest of the model.

    Attributes:
        gradients: those of the heads' weights, which stay until the step ends.
        assumes: the sizes that were made up, in words.
    """

    whole: int
    chunked: int
    gradients: int
    assumes: str

    def peaks(self) -> tuple[int, int]:
        """Of a step with nothing else in it, whole and chunked."""
        return fit.peak_of(self.gradients + self.whole), fit.peak_of(self.gradients + self.chunked)


@dataclass(frozen=True)
class Sizes:
    """`batch_size` stands in for a first axis whose size a trace leaves open."""

    batch_size: int | None
    is_fast: bool

    def rows(self, leading: Any) -> int:
        usual = (self.batch_size or DEFAULT_BATCH, *[_LIKELY_LENGTH] * len(leading))
        return math.prod(usual[at] if size is None else size for at, size in enumerate(leading))

    def is_large(self, leading: Any, classes: int | None) -> bool:
        if classes is None or classes < _FEWEST_CLASSES:
            return False
        return self.rows(leading) > _FEWEST_CHUNKS * self._chunk_rows(classes, 0)

    def bytes_of(self, logits: Any) -> int:
        return self.rows(logits.shape) * _ITEM_BYTES[dtype_name(logits)]

    def of_heads(self, deferred: Iterable[DeferredLogits]) -> HeadBytes:
        whole = chunked = gradients = 0
        assumes = ""
        for logits in deferred:
            (*leading, classes), width = logits.shape, logits.features.shape[-1]
            item = max(4, _ITEM_BYTES[dtype_name(logits)])  # a loss works in float32 at least
            rows, weights = self.rows(leading), classes * width * item
            gradient = weights if logits.head.trains_weights else 0
            # Both ways transpose or cast the weights. Chunks also add up their gradient, and copy
            # the features and their gradient.
            whole += LOSS_COPIES * rows * classes * item + weights
            chunked += _CHUNK_COPIES * self._chunk_rows(classes, width) * classes * item + weights
            chunked += 2 * gradient + 2 * rows * width * item
            gradients += gradient
            if None in leading[bool(self.batch_size) :]:
                assumes = f"{rows} rows of logits"
        return HeadBytes(whole, chunked, gradients, assumes)

    def _chunk_rows(self, classes: int, width: int) -> int:
        assert backend.compiled_heads is not None
        return backend.compiled_heads.chunk_rows(classes, width, self.is_fast)
