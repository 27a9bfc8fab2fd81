"""Building a program op by op. The rules that prove a halo also say what each op reads."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from slimskip.backends.algorithms.slabs.geometry import AxisLine, Reads
from slimskip.backends.algorithms.slabs.program import Link, Program, Scratch, SlabNode
from slimskip.backends.algorithms.tracing.trace import (
    FLATTENS,
    ImageTrace,
    Lines,
    Refusal,
    TraceValue,
)

Rule = Callable[[ImageTrace, list[TraceValue], TraceValue], Lines]
Axes = Mapping[int, int]  # the image's axis, by the tensor's dimension

# An op that needs everything at once may take this share of what the largest op takes.
_MOST_WHOLE = 0.9
_MOST_SKEW = 1.5  # between the scales of the axes of a tensor that is taken for an image


class Unstageable(Exception):
    """The model cannot run in stages. The text is a clause that says why."""


class Recorded(NamedTuple):
    """`given` has the weights and constants, and `structure` is the result with numbers in it."""

    program: Program
    inputs: Sequence[SlabNode]
    given: Mapping[SlabNode, Any]
    structure: Any


class Builder:
    def __init__(self) -> None:
        self.nodes: list[SlabNode] = []
        self.image: dict[int, int] = {}  # the first image's length along each axis
        self._derived: set[SlabNode] = set()
        self._patterns: dict[int, list[Axes]] = {}  # by rank, the latest last
        self._batch_sizes: set[int] = set()
        self._flattened: dict[SlabNode, str] = {}  # tokens and windows, with the op that made them

    def given(
        self, shape: Sequence[int], itemsize: int, dtype: Any, axes: Collection[int]
    ) -> SlabNode:
        """An input, with the `axes` of an image or with none; or a weight."""
        node = SlabNode(tuple(shape), itemsize, dtype, "the input")
        self.image = {axis: shape[axis] for axis in axes if shape[axis] > 1} | self.image
        self._batch_sizes.update(shape[:1] if axes else ())
        self._place(node, {axis: axis for axis in axes})
        self.add(node)
        self._derived.update([node] if axes else ())
        return node

    def add(self, node: SlabNode, rule: Rule | None = None) -> SlabNode:
        """Without a `rule`, or if that refuses, it runs whole."""
        if rule is not None:
            self.link(node, rule)
        if self._derived.intersection(node.inputs):
            self._derived.add(node)
            if node.is_whole:
                self._guess_axes(node)
            self._blame_flattening(node)
        if len(node.lines) == len(self.image):
            earlier = self._patterns.get(len(node.shape), [])
            pattern = _axes_of(node)
            self._patterns[len(node.shape)] = [*(x for x in earlier if x != pattern), pattern]
        self.nodes.append(node)
        return node

    def link(self, node: SlabNode, rule: Rule) -> None:
        if not any(each.lines for each in node.inputs):
            return
        # A mask or a position embedding has no lines, and can be cut as its neighbour is.
        lent = (_lent(node, each) for each in node.inputs if each.lines and len(node.inputs) > 1)
        for axes in itertools.chain([list(map(_axes_of, node.inputs))], lent):
            try:
                _link(node, rule, axes)
            except Refusal as refusal:
                node.refusal = node.refusal or f"{node.where} {refusal}"
            else:
                node.refusal = None
                return

    def spread(self, node: SlabNode) -> None:
        """For a broadcast from one position, which can make any part of an image as it is."""
        (source,) = node.inputs
        self._guess_axes(node)
        padded = (1,) * (len(node.shape) - len(source.shape)) + source.shape
        node.lines = {dim: line for dim, line in node.lines.items() if padded[dim] == 1}
        node.links = dict.fromkeys(node.lines, Link(Reads(), ()))

    def _guess_axes(self, node: SlabNode) -> None:
        """A wrong guess costs memory, but no exactness: each later op is still proved."""
        own = [_axes_of(each) for each in node.inputs if len(each.shape) == len(node.shape)]
        for axes in filter(None, [*own, *reversed(self._patterns.get(len(node.shape), []))]):
            scales = [node.shape[dim] / self.image[axis] for dim, axis in axes.items()]
            if max(scales) <= _MOST_SKEW * min(scales):
                return self._place(node, axes)
        return None

    def _blame_flattening(self, node: SlabNode) -> None:
        """The axes of tokens and windows are guesses, so what is refused along them may be local.

        Until they are an image again, the true cause is the op that flattened the image.
        """
        cause = next(filter(None, map(self._flattened.get, node.inputs)), None)
        if node.refusal and (cause or node.refusal.endswith(FLATTENS)):
            node.refusal = cause = cause or node.refusal
        has_every_axis = bool(node.lines) and len(node.lines) == len(self.image)
        if cause and not (has_every_axis and node.shape[0] in self._batch_sizes):
            self._flattened[node] = cause

    def obstacle(self, reason: str) -> Unstageable:
        """For a trace that cannot go on. If it stops among tokens or windows, they come first."""
        latest = next((node for node in reversed(self.nodes) if node in self._derived), None)
        cause = latest and self._flattened.get(latest)
        return Unstageable(f"{cause}. After that, {reason}" if cause else reason)

    def _place(self, node: SlabNode, axes: Axes) -> None:
        node.lines = {
            dim: AxisLine(axis, node.shape[dim], Fraction(node.shape[dim], self.image[axis]))
            for dim, axis in axes.items()
            if node.shape[dim] > 1 and axis in self.image
        }

    def output(self, node: SlabNode, run: Callable[..., Any]) -> SlabNode:
        """A last node for each result, which nothing else reads."""
        last = SlabNode(node.shape, node.itemsize, node.dtype, "the result", [node], run)
        last.needs_gradient = node.needs_gradient
        last.scratch = Scratch(0 if node.needs_gradient else 1.5)  # for `per_tile` and a copy
        return self.add(last, elementwise)

    def finish(self, outputs: Sequence[SlabNode]) -> Program:
        program = Program(self.nodes, outputs)

        def need(node: SlabNode) -> int:
            return node.nbytes + sum(each.nbytes for each in set(node.inputs) if each.lines)

        cut = (node for node in program.nodes if node.run and not node.is_whole)
        largest, causes = max(map(need, cut), default=0), refusals(program)
        for node, cause in causes.items():
            if need(node) > _MOST_WHOLE * largest:
                raise Unstageable(f"{cause}, on tensors as large as any in the model")
        return program


def refusals(program: Program) -> dict[SlabNode, str]:
    """The nodes that have to run whole because of the image, and the op that is the cause."""
    causes: dict[SlabNode, str] = {}
    for node in program.nodes:
        inherited = (causes[each] for each in node.inputs if each in causes)
        if node.is_whole and (cause := next(inherited, node.refusal)):
            causes[node] = cause
    return causes


def elementwise(trace: ImageTrace, operands: list[TraceValue], output: TraceValue) -> Lines:
    return trace.elementwise(operands, output)


def _link(node: SlabNode, rule: Rule, axes: Sequence[Axes]) -> None:
    """Each input gets new lines, so that the result's lines lead straight back to them."""
    values, places = [], dict[AxisLine, tuple[int, int]]()
    for position, (each, own) in enumerate(zip(node.inputs, axes, strict=True)):
        lines = {dim: AxisLine(axis, each.shape[dim]) for dim, axis in own.items()}
        places |= {line: (position, dim) for dim, line in lines.items()}
        values.append(TraceValue(each.shape, each.nbytes, lines, derived=bool(lines)))
    trace = ImageTrace((), 0, ())
    found = rule(trace, values, TraceValue(node.shape, node.nbytes))
    if trace.uncut:
        raise Refusal(next(filter(None, trace.uncut.values()), "").strip())
    links, placed = {}, {}
    for dim, line in found.items():
        sources = line.sources or ((line, Reads()),)
        if node.shape[dim] > 1:
            links[dim] = Link(sources[0][1], tuple(places[source] for source, _ in sources))
            known = (node.inputs[at].lines.get(own) for at, own in links[dim].sources)
            scale = next(filter(None, known), line).scale * line.scale
            placed[dim] = AxisLine(line.axis, node.shape[dim], scale)
    node.links, node.lines = links, placed


def _axes_of(node: SlabNode) -> Axes:
    return {dim: line.axis for dim, line in node.lines.items()}


def _lent(node: SlabNode, lender: SlabNode) -> list[Axes]:
    """Each input gets the axes of `lender`, where the two broadcast and are as long."""
    rank = len(lender.shape)
    ends = {(dim - rank, line.length): line.axis for dim, line in lender.lines.items()}
    return [
        {d: ends[key] for d, n in enumerate(x.shape) if (key := (d - len(x.shape), n)) in ends}
        for x in node.inputs
    ]
