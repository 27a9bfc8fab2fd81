"""Refusing a head that gives probabilities, which would silently get a second softmax.

Only the head's first outputs in a call are looked at. The op that made them settles the matter
where the framework knows it. Otherwise their values raise a suspicion, and since a few logits may
add up to 1 by chance, the head must then give probabilities for other features too.
"""

from collections.abc import Callable

from slimskip.backends.frameworks import dtype_name
from slimskip.backends.protocols.decoder import DecoderOps, Named
from slimskip.backends.protocols.types import Tensor

_SAMPLED_ROWS = 8
_PROBES = 14  # each twice as large as the last, and all within float16
_LOOSE, _TIGHT = 2e-2, 1e-4  # how far from 1 the probabilities add up, in half and full precision
_GOLDEN = 0.6180339887
_MESSAGE = (
    "The head must give logits, but it or the step seems to end in a softmax, and would get a "
    "second one. Remove it; no weight changes. Received: rows that add up to"
)


class SoftmaxCheck:
    """`probe` calls the head and leaves no trace in it. Without one, nothing is checked."""

    _seen: tuple[Tensor, Tensor] | None = None

    def __init__(self, ops: DecoderOps, probe: Callable[[Tensor], Tensor] | None) -> None:
        self._ops, self._probe, self._has_looked = ops, probe, probe is None

    def look(self, features: Tensor, outputs: Tensor) -> None:
        if self._has_looked:
            return
        self._has_looked = True
        if outputs.shape[-1] == 1:  # with one class, a second softmax changes nothing
            return
        is_softmax = self._ops.made_by_softmax(outputs)
        if is_softmax:
            raise ValueError(f"{_MESSAGE} 1")
        if is_softmax is None:
            with self._ops.without_gradients():
                # Adding 0 makes a copy, since a view would keep all the outputs alive.
                self._seen = features, self._sample(outputs) + 0

    def fault(self) -> Tensor | None:
        """A scalar to add to the results, as from `require_all`. Call it outside any loop."""
        if self._seen is None:
            return None
        ops, (features, rows), self._seen = self._ops, self._seen, None
        with ops.without_gradients():
            # A head may blank the rows of padding.
            filled = ops.where(ops.mean(abs(rows))[:, None] == 0, 1 / rows.shape[-1], rows)
            suspect = _add_up(ops, filled, _LOOSE) & ops.any(rows > 0)
            if ops.loops_on_values:
                guilty = self._probed(features, rows, suspect)
                # The head may be an identity, and the softmax may lie before it.
                if features.shape[-1] == rows.shape[-1]:
                    guilty = guilty | (suspect & _beyond_chance(ops, self._sample(features)))
            else:
                guilty = _beyond_chance(ops, rows)
            return ops.require_all(ops.reshape(~guilty, [1]), ops.arange(1, rows) + 1, _MESSAGE)

    def _sample(self, values: Tensor) -> Tensor:
        return self._ops.reshape(values, [-1, values.shape[-1]])[:_SAMPLED_ROWS]

    def _probed(self, features: Tensor, rows: Tensor, suspect: Tensor) -> Tensor:
        """Whether a `suspect` head keeps to probabilities for ever larger features."""
        ops, probe = self._ops, self._probe
        assert probe is not None

        def again(loop: Named) -> Named:
            places = ops.cast(ops.arange(ops.shape(features)[-1], rows) + 1, loop["size"])
            pattern = places * (places + loop["size"]) * _GOLDEN % 1 * 2 - 1
            found = self._sample(probe(features + ops.cast(pattern * loop["size"], features)))
            # A softmax written by hand may overflow, to NaN or to zeros.
            is_cleared = (_distance(ops, found) > _LOOSE) & (ops.mean(abs(found)) > 0)
            return {
                "size": loop["size"] * 2,
                "suspect": ~ops.any(is_cleared),
                # Equal logits, as from a head that starts at zero, prove nothing.
                "uneven": loop["uneven"] | ops.any(abs(found - found[:, :1]) > 0),
            }

        size = ops.widen(ops.cast(suspect, rows))
        loop = {"size": size, "suspect": suspect, "uneven": suspect & ~suspect}
        loop = ops.repeat_while(lambda x: x["suspect"] & (x["size"] < 2**_PROBES), again, loop)
        return loop["suspect"] & loop["uneven"]


def _add_up(ops: DecoderOps, rows: Tensor, tolerance: float) -> Tensor:
    """Whether every row adds up to 1. It is false for NaN.

    A mean is used since a graph's optimiser would turn `~(a < b)` into `a >= b`, which NaN fails.
    """
    distances = _distance(ops, rows)
    return ops.mean(ops.cast(distances < tolerance, distances)) > 1 - 0.5 / _SAMPLED_ROWS


def _distance(ops: DecoderOps, rows: Tensor) -> Tensor:
    """How far each row is from probabilities, which add up to 1 and are not negative."""
    rows = ops.widen(rows)
    total, size = (ops.mean(x) * rows.shape[-1] for x in (rows, abs(rows)))
    return abs(total - 1) + size - total


def _beyond_chance(ops: DecoderOps, rows: Tensor) -> Tensor:
    """Whether the rows are probabilities, in more values than chance could explain.

    One-hot rows do not count, since a step may give those as its logits.
    """
    tolerance, needed = (_LOOSE, 8) if "16" in dtype_name(rows) else (_TIGHT, 3)
    rows = ops.widen(rows)
    differs = ops.mean(abs(rows[1:] - rows[:-1])) > 2 * tolerance
    free_values = (1 + ops.total(ops.cast(differs, rows))) * (rows.shape[-1] - 1)
    are_telling = ops.any(rows * rows != rows) & ops.any(rows != rows[:, :1])
    return _add_up(ops, rows, tolerance) & are_telling & (free_values >= needed)
