"""What a pass takes beyond its ops' results and their own scratch. Only a budget counts it."""

from collections.abc import Sequence

import tensorflow as tf

from slimskip.backends.tensorflow.ops import costs, pieces, traits
from slimskip.backends.tensorflow.values import Value, is_vector

_OPS_PER_FORWARD_OP = 6  # in a whole step, with backward and the replays


class Overheads:
    """`sizes` are those of the plan's values, of which it raises some."""

    def __init__(self, sizes: list[int]) -> None:
        self._sizes = sizes
        self._vector_bytes = 0
        self._kinds_with_gradient: set[tuple[str, tf.DType]] = set()
        self._untaped_kinds: set[tuple[str, tf.DType]] = set()
        self._row_gradients = 0  # the most bytes of those of one cut's results

    def total(self, op_count: int) -> int:
        tracing = costs.bytes_of_trace(_OPS_PER_FORWARD_OP * op_count) * tf.inside_function()
        fixed_scratch = max((costs.fixed_scratch(*x) for x in self._kinds_with_gradient), default=0)
        return int(fixed_scratch + self._vector_bytes + self._row_gradients + tracing)

    def note_op(
        self,
        kind: str,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        is_taped: bool,
        is_cut: bool,
    ) -> None:
        if not is_cut:
            self._vector_bytes += sum(value.size for value in outputs if is_vector(value))
        elif is_taped:
            self._row_gradients = max(self._row_gradients, sum(value.size for value in outputs))
        if costs.is_plain_graph() and not is_cut and kind not in traits.CONTRACTIONS:
            made = [value for value in outputs if not is_vector(value)]
            pieces.count_as_overwritten(inputs, made, self._sizes)
        if costs.is_plain_graph() and kind == "Mul":
            self._count_as_broadcast(inputs, outputs[0])
        if is_taped:
            self.note_gradient(kind, outputs)
        else:
            self.note_untaped(kind, outputs)

    def note_gradient(self, kind: str, outputs: Sequence[Value]) -> None:
        self._kinds_with_gradient |= _with_dtypes(kind, outputs)

    def note_untaped(self, kind: str, outputs: Sequence[Value | tf.Tensor]) -> None:
        """An op that no tape sees. A gradient that we cannot see into may still be for it."""
        self._untaped_kinds |= _with_dtypes(kind, outputs)

    def note_unknown_gradient(self) -> None:
        self._kinds_with_gradient |= self._untaped_kinds

    def _count_as_broadcast(self, factors: Sequence[Value], product: Value) -> None:
        """A graph's optimiser multiplies small factors first, as soon as a replay has them.

        So a norm's statistics, times its scale, may take as much as the norm's result.
        """
        sizes, waiting = self._sizes, list(factors)
        while waiting:
            value = waiting.pop()
            is_statistic = value.memory >= 0 and value.shape[-1:] == (1,)
            if value.call and is_statistic and sizes[value.memory] < product.size:
                sizes[value.memory] = product.size
                waiting += value.call.inputs


def _with_dtypes(kind: str, outputs: Sequence[Value | tf.Tensor]) -> set[tuple[str, tf.DType]]:
    return {(kind, value.dtype) for value in outputs if value.dtype.is_floating}
