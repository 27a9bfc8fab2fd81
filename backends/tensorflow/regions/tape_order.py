"""Making a tape walk one region after another, and add up gradients as they come.

Left alone, it goes breadth first, so that many regions would be in memory at once. It also holds
all the gradients of a tensor until the last has come. Two kinds of entry that stand for no op
prevent this. Neither changes what any tensor's gradient is.

- A token is made from the results of the ops between two borders of regions, and the ops up to
  the next border read it. No gradient flows through it.
- A link stands for an earlier tensor among those ops. It is made from the link before it.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow import internals
from slimskip.backends.tensorflow.planning.recording import TapedOp
from slimskip.backends.tensorflow.values import Value


class TapeOrder:
    """`on_sum(is_last, gradient)` sees each partial sum, and returns the one to go on with.

    `share_tapes(tensors)` says whether a tape that watches one of them surely watches them all.
    """

    def __init__(
        self, on_sum: Callable[[bool, Any], Any], share_tapes: Callable[[list[Tensor]], bool]
    ) -> None:
        self._on_sum, self._share_tapes = on_sum, share_tapes
        self._border = 0
        self._token = tf.constant(0.0)
        self._results: list[Any] = []
        self._links = weakref.WeakKeyDictionary[Value, tuple[int, Tensor]]()

    def record(
        self,
        border: int,
        taped: TapedOp,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        gradient: Callable[..., list[Any]],
    ) -> None:
        """Put an op on the tapes. `border` is the latest one before it."""
        if border != self._border:
            self._border = border
            earlier, self._results = [self._token, *self._results], []
            self._token = _entry(earlier, functools.partial(_no_gradients, len(earlier)))
        read = [self._as_read(*pair) for pair in zip(taped.inputs, inputs, strict=False)]
        backward = functools.partial(_none_for_token, gradient)
        internals.record_backward_only(taped.kind, list(outputs), [*read, self._token], backward)
        self._results += [value.identity for value in taped.outputs]

    def _as_read(self, value: Value, tensor: Tensor) -> Tensor:
        is_large = value.memory >= 0 or value.dtype == tf.resource
        if value.maker >= self._border or not is_large or not self._share_tapes([tensor]):
            return tensor
        border, link = self._links.get(value, (None, tensor))
        # The tape that the link was made for may have ended, and another may watch the tensor.
        if not (internals.is_recorded([link]) and self._share_tapes([tensor, link])):
            border, link = None, tensor
        if border != self._border:
            on_sum = functools.partial(self._on_sum, link is tensor and value.maker < 0)
            link = _entry([link, self._token], lambda gradient: [on_sum(gradient), None])
            self._links[value] = self._border, link
        return link


def _entry(inputs: list[Any], gradient: Callable[[Any], list[Any]]) -> Tensor:
    result = tf.constant(0.0)
    internals.record_backward_only("Identity", [result], inputs, gradient)
    return result


def _no_gradients(count: int, _: Any) -> list[None]:
    return [None] * count


def _none_for_token(gradient: Callable[..., list[Any]], *given: Any) -> list[Any]:
    return [*gradient(*given), None]
