"""Finding concatenation chains, transitions, stems and sums in a graph, by structure alone."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from slimskip.backends.keras.skips import has_mask
from slimskip.layers.conversion_findings import LONGEST_STEM, Finding
from slimskip.layers.keras.converted import stages
from slimskip.layers.keras.converted.graph import Call, Graph, Region, Symbol
from slimskip.layers.keras.converted.parts import Chain, Part, Stretch, Sum
from slimskip.layers.keras.dispatch import keras

_LONGEST_RUN = 32  # calls, in a stem or a transition
_LARGEST_BRANCH = 256  # calls, in one layer of a chain or one branch of a sum


class _Link(NamedTuple):
    """One layer of a dense block, and the concatenation that appends its result."""

    region: Region
    concatenation: Call
    axis: int
    new_first: bool


class Search:
    """Claims each call for at most one part. `reserved` calls are converted in another way."""

    def __init__(self, graph: Graph, reserved: Iterable[Call]) -> None:
        self.graph = graph
        self.parts: list[Part] = []
        self._taken = set(reserved)
        self._reasons: dict[Call, str] = {}
        self._axes = {call: axis for call in graph.calls if (axis := _axis_of(call)) is not None}
        self._pieces: dict[tuple[int, int], list[Symbol]] = {}
        for call, axis in self._axes.items():
            self._pieces[id(call.outputs[0]), axis] = self._flattened(call.inputs, axis)

        self._find_dense_blocks()
        self._find_chains()
        blocks = [part for part in self.parts if isinstance(part, Chain)]
        for block in blocks:
            self._find_transition(block)
        for block in blocks:
            self._find_stem(block)
        sums = [call for call in graph.calls if _is_sum(call)]
        for call in sums:
            self._find_sum(call)
        self.left = [
            (
                call.position,
                Finding(call.operation.name, kind, "left", self._reasons.get(call, why)),
            )
            for kind, calls, why in (
                ("concatenation", self._axes, "its inputs do not form a chain"),
                ("sum", sums, "no term has two layers or more to itself"),
            )
            for call in calls
            if call not in self._taken and len(call.inputs) > 1
        ]

    def _claim(self, part: Part) -> None:
        self.parts.append(part)
        self._taken.update(part.calls)

    def _is_free(self, call: Call) -> bool:
        return call not in self._taken and not has_mask([*call.inputs, *call.outputs])

    def _flattened(self, symbols: Sequence[Symbol], axis: int) -> list[Symbol]:
        return [piece for each in symbols for piece in self._pieces.get((id(each), axis), [each])]

    def _region(
        self, result: Symbol, is_source: Callable[[Symbol], bool], after: int
    ) -> Region | None:
        """The calls later than position `after` that make `result` from one source."""
        calls: set[Call] = set()
        sources: dict[int, Symbol] = {}
        waiting = [result]
        while waiting:
            symbol = waiting.pop()
            maker = self.graph.maker(symbol)
            if is_source(symbol):
                sources[id(symbol)] = symbol
            elif maker is None or maker.position <= after or len(calls) > _LARGEST_BRANCH:
                return None
            elif maker not in calls:
                calls.add(maker)
                waiting += maker.inputs
        if len(sources) != 1 or not calls:
            return None
        return Region(sources.popitem()[1], _in_order(calls), result)

    def _usable(self, region: Region, merge: Call, axis: int) -> bool:
        ends = (region.source, region.result, merge.outputs[0])
        if tap := self.graph.tap_in(region):
            self._reasons[merge] = f"`{tap.operation.name}` is read from outside its layer"
        elif has_mask(s for call in (*region.calls, merge) for s in (*call.inputs, *call.outputs)):
            self._reasons[merge] = "it carries a Keras mask"
        elif len({end.dtype for end in ends}) > 1 or not keras.backend.is_float_dtype(
            ends[0].dtype
        ):
            self._reasons[merge] = "its inputs are not all of one floating-point dtype"
        elif None in (end.shape[axis] for end in ends):
            self._reasons[merge] = "the widths of its inputs are unknown"
        else:
            return self._taken.isdisjoint([*region.calls, merge])
        return False

    def _link(self, call: Call, axis: int) -> _Link | None:
        for new_first in (False, True):
            new, *old = call.inputs if new_first else [call.inputs[-1], *call.inputs[:-1]]
            pieces = self._flattened(old, axis)
            wanted = list(map(id, pieces))

            def is_source(symbol: Symbol, wanted: list[int] = wanted) -> bool:
                return list(map(id, self._flattened([symbol], axis))) == wanted

            region = self._region(new, is_source, max(map(self.graph.position, pieces), default=-1))
            if region is not None and self._usable(region, call, axis):
                return _Link(region, call, axis, new_first)
        return None

    def _find_dense_blocks(self) -> None:
        blocks: list[list[_Link]] = []
        open_ends: dict[tuple[int, int, bool], list[_Link]] = {}
        for call, axis in self._axes.items():
            if len(call.inputs) > 1 and (link := self._link(call, axis)):
                links = open_ends.pop((id(link.region.source), axis, link.new_first), [])
                blocks += [] if links else [links]
                links.append(link)
                open_ends[id(call.outputs[0]), axis, link.new_first] = links
        for links in sorted(blocks, key=len, reverse=True):
            regions, merges = (
                [link.region for link in links],
                [each.concatenation for each in links],
            )
            axis, new_first = links[0].axis, links[0].new_first
            block = Chain(self.graph, regions, merges, axis, dense=True, new_first=new_first)
            # A lone link is as often the bottom of a U-Net, where recomputing saves little.
            if len(links) == 1 and stages.as_layers(regions, axis) is None:
                self._reasons.setdefault(merges[0], "it appends one layer's result only")
            elif any(
                self.graph.position(s) > self.graph.position(block.source) for s in block.inputs
            ):
                self._reasons[merges[-1]] = "it is built from concatenations outside the chain"
            elif self._taken.isdisjoint(block.calls):
                self._claim(block)

    def _find_chains(self) -> None:
        """One concatenation of x, f(x), g(f(x)) and so on."""
        for call, axis in self._axes.items():
            regions = []
            for source, result in itertools.pairwise(call.inputs):
                is_source = functools.partial(operator.is_, source)
                region = self._region(result, is_source, self.graph.position(source))
                if len(call.inputs) < 3 or region is None or not self._usable(region, call, axis):
                    break
                regions.append(region)
            if len(regions) == len(call.inputs) - 1 >= 2:
                self._claim(Chain(self.graph, regions, [call], axis, dense=False, new_first=False))

    def _is_step(self, call: Call) -> bool:
        return self._is_free(call) and len(call.inputs) == len(call.outputs) == 1

    def _find_transition(self, block: Chain) -> None:
        """Steps that prepare the block's output, one convolution, then dropout and a pool."""
        for first in self.graph.readers(block.result):
            run: list[Call] = []
            call: Call | None = first
            while call is not None and self._is_step(call) and len(run) < _LONGEST_RUN:
                follows = isinstance(call.operation, (*stages.DROPOUTS, *stages.POOLS))
                if any(map(_convolves, run)) and not follows:
                    break
                run.append(call)
                readers = self.graph.readers(call.outputs[0])
                private = len(readers) == 1 and not self.graph.escapes(
                    call.outputs[0], set(readers)
                )
                call = readers[0] if private else None
            if any(map(_convolves, run[1:])):
                self._claim(Stretch("transition", _run_of(run), block.axis))

    def _find_stem(self, block: Chain) -> None:
        """The last few convolutions before a block, each with the steps that follow it."""
        run: list[Call] = []
        symbol = block.source
        while (
            (call := self.graph.maker(symbol)) and self._is_step(call) and len(run) < _LONGEST_RUN
        ):
            if run and self.graph.escapes(symbol, {run[0]}):
                break
            run.insert(0, call)
            symbol = call.inputs[0]
        starts = [at for at, call in enumerate(run) if _convolves(call)][-LONGEST_STEM:]
        padded = [at > 0 and isinstance(run[at - 1].operation, stages.PADDINGS) for at in starts]
        starts = [at - pad for at, pad in zip(starts, padded, strict=True)]
        for start, stop in itertools.pairwise([*starts, len(run)]):
            if not _convolves(run[stop - 1]):  # a convolution alone keeps only its input anyway
                self._claim(Stretch("stem", _run_of(run[start:stop]), block.axis))

    def _find_sum(self, call: Call) -> None:
        result = call.outputs[0]
        if any((s.shape, s.dtype) != (result.shape, result.dtype) for s in call.inputs):
            self._reasons[call] = "its terms differ in shape or dtype"
        elif has_mask([*call.inputs, result]):
            self._reasons[call] = "it carries a Keras mask"
        elif call not in self._taken:
            branches = [self._branch(term, call) for term in call.inputs]
            if any(branch.calls for branch in branches):
                self._claim(Sum(branches, call))

    def _branch(self, term: Symbol, total: Call) -> Region:
        """The largest region that serves `term` alone; an empty one if that is not worth it."""
        best = Region(term, (), term)
        if len(self.graph.readers(term)) > 1:
            return best
        calls: set[Call] = set()
        frontier = {id(term): term}
        while len(calls) < _LARGEST_BRANCH:
            maker = self.graph.maker(max(frontier.values(), key=self.graph.position))
            if maker is None or not self._is_free(maker) or _is_sum(maker):
                break
            if any(self.graph.escapes(s, {total} if s is term else calls) for s in maker.outputs):
                break
            calls.add(maker)
            for symbol in maker.outputs:
                frontier.pop(id(symbol), None)
            frontier |= {id(symbol): symbol for symbol in maker.inputs}
            source, *others = frontier.values()
            layers = sum(_layer_count(call.operation) for call in calls)
            if not others and layers > 1 and keras.backend.is_float_dtype(source.dtype):
                best = Region(source, _in_order(calls), term)
        return best


def _axis_of(call: Call) -> int | None:
    """The axis of a concatenation, counted from the front."""
    is_op = call.is_op("Concatenate") and call.takes_only_tensors
    if not (is_op or call.is_layer(keras.layers.Concatenate)) or call.operation.axis is None:
        return None
    return int(call.operation.axis % len(call.outputs[0].shape))


def _is_sum(call: Call) -> bool:
    is_op = call.is_op("Add") and call.takes_only_tensors
    return len(call.inputs) > 1 and (is_op or call.is_layer(keras.layers.Add))


def _convolves(call: Call) -> bool:
    return isinstance(call.operation, keras.Layer) and hasattr(call.operation, "kernel_size")


def _layer_count(operation: object) -> int:
    if isinstance(operation, keras.Model):
        return len(operation.layers)
    return isinstance(operation, keras.Layer)


def _in_order(calls: Iterable[Call]) -> tuple[Call, ...]:
    return tuple(sorted(calls, key=lambda call: call.position))


def _run_of(calls: Sequence[Call]) -> Region:
    return Region(calls[0].inputs[0], tuple(calls), calls[-1].outputs[0])
