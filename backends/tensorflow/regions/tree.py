"""Which values are kept, and which are made again when backward enters a region."""

import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from slimskip.backends.frameworks import warn
from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow.planning.recording import TapedOp
from slimskip.backends.tensorflow.values import RecordedOp, Value, is_numeric

Cutter = Callable[[Tensor], Tensor]

_WORTH_A_WARNING = 1 << 20  # bytes


@dataclass(eq=False)
class Region:
    """`first` is the number of its first op. `needs` has what its backward pass reads."""

    outer: "Region | None"
    first: int
    needs: weakref.WeakKeyDictionary[Value, None] = field(default_factory=weakref.WeakKeyDictionary)

    def path(self) -> list["Region"]:
        """From the outermost region to this one. The whole recording is not among them."""
        return [] if self.outer is None else [*self.outer.path(), self]


class RegionTree:
    """The regions of a forward pass, as it runs. `region` is the innermost open one.

    Attributes:
        borders: the number of each op at which a region began or ended.
        cheap: values that are never kept. Backward makes each again once, for all its readers.
    """

    def __init__(self) -> None:
        self.region = Region(None, 0)
        self.borders = [0]
        self.cheap = weakref.WeakSet[Value]()
        self._count = self._dropped = 0
        self._kept = Counter[str]()

    def enter(self) -> None:
        self.region = Region(self.region, self._count)
        self.borders.append(self._count)

    def leave(self) -> None:
        self.region = self.region.outer or self.region
        self.borders.append(self._count)

    def add(self, taped: TapedOp, is_taken_over: bool, obstacles: Mapping[int, str]) -> None:
        """Call it while the op's tensors are alive. `obstacles` are those of its `Recording`."""
        self._count = taped.number + 1
        for value in taped.inputs:
            if value.maker < self.region.first:
                self._keep(value)
        for value in taped.saved if is_taken_over else ():
            if self.region.outer is None:
                self._keep(value)
            elif value.call:
                self._dropped += 0 if value in self.region.needs else value.size
                self.region.needs[value] = None
        if self.region.outer is not None and taped.kind != "IdentityN":  # it only hands tensors on
            for value in (x for x in taped.outputs if x.index in obstacles):
                self._kept[obstacles[value.index]] += value.size

    def warn_if_little_is_saved(self) -> None:
        if self._kept.total() > max(self._dropped, _WORTH_A_WARNING):
            warn(
                "Most activations of a layer are kept instead of recomputed. For the largest part, "
                f"{self._kept.most_common(1)[0][0]}. Results are unchanged."
            )

    def _keep(self, value: Value) -> None:
        if value.call is None or value in self.cheap:
            return
        owner = self.region
        while owner.outer is not None and value.maker < owner.first:
            owner = owner.outer
        if owner.outer is None:
            value.tensor = value.original()
        else:
            owner.needs[value] = None

    def keep_instead(self, whole: Value, pieces: Sequence[tuple[Value, Cutter]]) -> None:
        """Keep `whole`, and cut the pieces out of it when they are needed."""
        if self.region.outer is not None:  # the outer region makes the pieces again anyway
            return
        whole.tensor, whole.call = whole.original(), None
        for piece, cut in pieces:
            if piece.call is not None and piece is not whole:
                piece.tensor, piece.position = None, 0
                piece.call = RecordedOp(on_lists(cut), [whole], -1, [weakref.ref(piece)])


def on_lists(function: Callable[..., Tensor]) -> Callable[[list[Tensor]], list[Tensor]]:
    """A function with one result, in the form in which a replay calls it."""
    return lambda inputs: [function(*inputs)]


def has_features(taped: TapedOp) -> bool:
    """Whether it is worth taking over. An op on vectors alone holds next to nothing."""
    values = (*taped.inputs, *taped.outputs)
    return any(x.memory >= 0 for x in values) and all(is_numeric(x.dtype) for x in values)
