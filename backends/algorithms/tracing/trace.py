"""What a model does to an image, followed op by op on tensors that hold no data.

A framework's tracer reports each op here, with a rule made from the methods of `ImageTrace`.
"""

import math
import operator
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from slimskip.backends.algorithms.slabs.geometry import (
    AxisLine,
    Reads,
    nearest_is_regular,
    repeated,
    resized,
    window,
)

Lines = dict[int, AxisLine]  # by the tensor's dimension

WHOLE_IMAGE = "reads the whole image, as global pooling and statistics of the input do"
MOVES = "moves or picks positions along an axis of the image"
FLATTENS = (
    "flattens the image or cuts it into windows, and slimskip cannot follow such tokens or windows "
    "through attention or a dense head"
)
RANDOM = "draws random numbers; a model in training mode needs `model.eval()`"
_LARGEST_RESIZE_TERM = 8
_REASONS = (
    (r"instance_norm|group_norm", "normalises by statistics of the whole image"),
    (r"attention", "is attention, in which every position reads every other"),
    (r"adaptive|mean|sum|std|var|max$|min$|norm", WHOLE_IMAGE),
)


class Refusal(Exception):
    """No halo makes this op exact. The text continues a sentence that names it."""


@dataclass(eq=False)
class TraceValue:
    shape: tuple[int, ...]
    nbytes: int
    lines: Lines = field(default_factory=dict)
    derived: bool = False  # from the image
    level_dims: Collection[int] = ()  # along which it is known not to change
    refusal: str | None = None

    def varies(self, dim: int, rank: int) -> bool:
        """Whether it may change along `dim` of a tensor of `rank` that it is broadcast to."""
        own = dim - rank + len(self.shape)
        return own >= 0 and self.shape[own] > 1 and own not in self.level_dims

    def shape_without(self, pixels: Mapping[int, int]) -> tuple[int, ...]:
        """Its shape if the image were shorter by so many `pixels` along each axis."""
        lengths = {
            d: x.length - int(pixels.get(x.axis, 0) * x.scale) for d, x in self.lines.items()
        }
        return tuple(lengths.get(dim, size) for dim, size in enumerate(self.shape))


def level_dims(operands: Sequence[TraceValue], rank: int) -> list[int]:
    """The dimensions along which an elementwise result cannot change. With no operands, all."""
    return [dim for dim in range(rank) if not any(each.varies(dim, rank) for each in operands)]


@dataclass(frozen=True)
class TraceStep:
    """An op that must be the same, but for sizes, on a tile as on the image."""

    where: str
    signature: object
    outputs: Sequence[TraceValue]


def unknown(op: str) -> Refusal:
    known = (reason for pattern, reason in _REASONS if re.search(pattern, op.lower()))
    return Refusal(next(known, "is not an op whose reach is known"))


class ImageTrace:
    def __init__(self, shape: Sequence[int], itemsize: int, axes: Collection[int]) -> None:
        self.lines = [AxisLine(axis, shape[axis]) for axis in axes if shape[axis] > 1]
        placed = {line.axis: line for line in self.lines}
        self.image = TraceValue(tuple(shape), math.prod(shape) * itemsize, placed, derived=True)
        self.steps: list[TraceStep] = []
        self.outputs: list[TraceValue] = []
        self.output_dtypes: list[object] = []
        self.peak_bytes = self.image.nbytes
        # Axes that are exact only uncut, with the reason. None is for an axis too short to follow.
        self.uncut: dict[int, str | None] = {}
        self.first_refusal: str | None = None
        self.writes_in_place = False
        self._where = ""

    def follow(
        self,
        where: str,
        inputs: Sequence[TraceValue],
        outputs: Sequence[TraceValue],
        rule: Callable[[TraceValue], Lines],
    ) -> None:
        """Place the image's axes in each of an op's `outputs`.

        A refusal travels with the data, and counts only if it reaches the model's result.
        """
        self._where = where
        inherited = next((value.refusal for value in inputs if value.refusal), None)
        for output in outputs:
            output.derived = any(value.derived for value in inputs)
            output.refusal = inherited
            try:
                output.lines = rule(output)
            except Refusal as refusal:
                output.refusal = inherited or f"{where} {refusal}"
                self.first_refusal = self.first_refusal or output.refusal
                # A guess, from which a run with an explicit halo takes its stride and scale.
                output.lines = {
                    dim: line
                    for value in inputs
                    if len(value.shape) == len(output.shape)
                    for dim, line in value.lines.items()
                    if output.shape[dim] == line.length
                }

    def _line(self, length: int, *sources: tuple[AxisLine, Reads]) -> AxisLine:
        source, reads = sources[0]
        scale = source.scale * Fraction(reads.divisor, reads.step)
        self.lines.append(AxisLine(source.axis, length, scale, sources))
        return self.lines[-1]

    def elementwise(
        self, operands: Sequence[TraceValue], output: TraceValue, skip: int = -1
    ) -> Lines:
        """Operands that broadcast against each other, in all dimensions but `skip`."""
        found: dict[int, list[AxisLine]] = {}
        for operand in operands:
            for dim, line in operand.lines.items():
                found.setdefault(dim + len(output.shape) - len(operand.shape), []).append(line)
        if skip in found:
            raise Refusal("joins pieces along an axis of the image, as circular padding does")
        placed = {}
        for dim, lines in found.items():
            first = lines[0]
            if any((line.axis, line.scale) != (first.axis, first.scale) for line in lines):
                raise Refusal("combines tensors whose pixels do not line up")
            if any(line.length != output.shape[dim] for line in lines):
                raise Refusal("repeats the image, or spreads one position over it")
            for operand in operands:
                own = dim - len(output.shape) + len(operand.shape)
                varies = operand.varies(dim, len(output.shape))
                if varies and own not in operand.lines and first.axis not in self.uncut:
                    raise Refusal("uses values that depend on the position in the image")
            sources = [(line, Reads()) for line in dict.fromkeys(lines)]
            placed[dim] = self._line(first.length, *sources) if len(sources) > 1 else first
        if len({line.axis for line in placed.values()}) < len(placed):
            raise Refusal("pairs every position with every other")
        return placed

    def slide(
        self,
        x: TraceValue,
        output: TraceValue,
        reads: Mapping[int, Reads],
        mixes: Iterable[int] = (),
    ) -> Lines:
        """An op that reads neighbours along the dimensions in `reads`, and all of `mixes`."""
        self.check_unmixed(x, mixes)
        return {
            dim: self._line(output.shape[dim], (line, reads[dim])) if dim in reads else line
            for dim, line in x.lines.items()
        }

    def check_unmixed(self, x: TraceValue, dims: Iterable[int], reason: str = WHOLE_IMAGE) -> None:
        if any(dim % len(x.shape) in x.lines for dim in dims if x.shape):
            raise Refusal(reason)

    def check_weights(self, *weights: TraceValue) -> None:
        if any(weight.lines for weight in weights):
            raise Refusal("takes its weights from the image, as attention does")

    def along(self, x: TraceValue, output: TraceValue, dims: Iterable[int]) -> Lines:
        """An op that mixes `dims`, and keeps or removes them."""
        mixed = {dim % len(x.shape) for dim in dims if x.shape}
        self.check_unmixed(x, mixed)
        if len(output.shape) == len(x.shape):
            return dict(x.lines)
        return {dim - sum(other < dim for other in mixed): line for dim, line in x.lines.items()}

    def einsum(self, equation: str, operands: Sequence[TraceValue], output: TraceValue) -> Lines:
        """Once the sums are known to leave the image's axes alone, it is an elementwise product."""
        given, arrow, result = equation.replace(" ", "").partition("->")
        if len(operands) > 2:
            raise unknown("einsum")
        if not arrow:
            result = "..." + "".join(
                sorted(x for x in given if x.isalpha() and given.count(x) == 1)
            )
        kept, aligned = _letters(result, len(output.shape)), []
        for term, operand in zip(given.split(","), operands, strict=True):
            own = _letters(term, len(operand.shape))
            mixed = [dim for dim, x in enumerate(own) if x not in kept or own.count(x) > 1]
            self.check_unmixed(operand, mixed)
            shape = tuple(operand.shape[own.index(x)] if x in own else 1 for x in kept)
            lines = {kept.index(own[dim]): line for dim, line in operand.lines.items()}
            aligned.append(TraceValue(shape, 0, lines))
        return self.elementwise(aligned, output)

    def permute(self, x: TraceValue, order: Sequence[int]) -> Lines:
        order = [dim % len(order) for dim in order]
        return {order.index(dim): line for dim, line in x.lines.items()}

    def insert(self, x: TraceValue, dim: int) -> Lines:
        dim %= len(x.shape) + 1
        return {own + (own >= dim): line for own, line in x.lines.items()}

    def stack(self, operands: Sequence[TraceValue], dim: int) -> Lines:
        one = TraceValue(operands[0].shape, 0)
        one.lines = self.elementwise(operands, one)
        return self.insert(one, dim)

    def reshape(self, x: TraceValue, output: TraceValue) -> Lines:
        """An axis may stay, absorb the dimensions after it, or split into blocks and an offset."""
        starts = {
            math.prod(output.shape[:dim]): dim for dim, size in enumerate(output.shape) if size > 1
        }
        placed = {}
        for dim, line in x.lines.items():
            if line.length == 1:
                self.uncut.setdefault(line.axis, None)
                continue
            target = starts.get(math.prod(x.shape[:dim]))
            length = 0 if target is None else output.shape[target]
            if target is None or (length % line.length and line.length % length):
                raise Refusal(FLATTENS)
            if length == line.length:
                placed[target] = line
            elif length > line.length:
                placed[target] = self._line(length, (line, repeated(length // line.length)))
            else:
                block = line.length // length
                placed[target] = self._line(length, (line, window(block, block)))
        return placed

    def resize(
        self,
        x: TraceValue,
        output: TraceValue,
        factors: Mapping[int, float | None],
        radius: int,
        *,
        antialias: bool = False,
        align_corners: bool = False,
        from_centres: bool = False,
    ) -> Lines:
        """Interpolation, by a stated factor or to a size. Radius 0 is nearest neighbour."""
        placed = dict(x.lines)
        for dim in factors.keys() & x.lines.keys():
            line, length, factor = placed.pop(dim), output.shape[dim], factors[dim]
            if align_corners and length != line.length:
                raise Refusal("aligns corners, so its weights depend on the image's size")
            ratio = Fraction(length, line.length) if factor is None else Fraction(factor)
            scale = ratio.limit_denominator(1024)
            if abs(scale - ratio) > 1e-12 or min(scale.as_integer_ratio()) > _LARGEST_RESIZE_TERM:
                self.uncut[line.axis] = (
                    f"{self._where} resizes {line.length} positions to {length}, which is no "
                    "simple ratio; `pad=` can make the size a multiple of the network's stride"
                )
                continue
            if not radius and not nearest_is_regular(scale, length, from_centres=from_centres):
                self.uncut[line.axis] = (
                    f"{self._where} resizes by {scale}, and rounding then decides which "
                    "neighbour is the nearest"
                )
                continue
            reach = radius * math.ceil(1 / scale) + 1 if antialias else max(radius, 1)
            nearest_up = not radius and scale.denominator == 1
            reads = repeated(scale.numerator) if nearest_up else resized(scale, reach)
            placed[dim] = self._line(length, (line, reads))
        return placed


def _letters(term: str, rank: int) -> list[str]:
    """A name for each dimension. Those of an ellipsis are numbered from the last."""
    before, _, after = term.partition("...")
    return [*before, *map(str, range(rank - len(before + after), 0, -1)), *after]


def find_difference(whole: ImageTrace, tile: ImageTrace) -> str | None:
    """Where Python code acts on the size in a way that the lines do not predict, if anywhere."""
    removed = dict(enumerate(map(operator.sub, whole.image.shape, tile.image.shape)))

    def fits(value: TraceValue, other: TraceValue) -> bool:
        return not value.derived or value.shape_without(removed) == other.shape

    last = "the model"
    for step, other in zip(whole.steps, tile.steps, strict=False):
        last = step.where
        if step.outputs and all(value.refusal for value in step.outputs):
            continue
        if step.signature != other.signature or not all(map(fits, step.outputs, other.outputs)):
            break
    else:
        same_counts = (len(whole.steps), len(whole.outputs)) == (len(tile.steps), len(tile.outputs))
        if same_counts and all(map(fits, whole.outputs, tile.outputs)):
            return None
    return f"{last} depends on the image's size in a way that a tile does not reproduce"
