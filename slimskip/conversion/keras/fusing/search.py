"""Finding dense blocks and their transitions in a graph, by structure alone."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from slimskip.backends.keras.skips import has_mask
from slimskip.conversion.keras.fusing import stages
from slimskip.conversion.keras.fusing.parts import Block, Part, Transition
from slimskip.conversion.keras.graph import Graph, LayerNode, Region, Symbol
from slimskip.layers.keras.dispatch import keras

_LONGEST_RUN = 32  # calls, in a transition
_LARGEST_BRANCH = 256  # calls, in one layer of a block


class _Link(NamedTuple):
    """One layer of a dense block, and the concatenation that appends its result."""

    region: Region
    concatenation: LayerNode
    axis: int


class Search:
    """Claims each call for at most one of `parts`, whether or not its layers can be fused."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.parts: list[Part] = []
        self._taken: set[LayerNode] = set()
        self._axes = {call: axis for call in graph.calls if (axis := _axis_of(call)) is not None}
        self._pieces: dict[tuple[int, int], list[Symbol]] = {}
        for call, axis in self._axes.items():
            self._pieces[id(call.outputs[0]), axis] = self._flattened(call.inputs, axis)
        self._find_dense_blocks()
        for block in [part for part in self.parts if isinstance(part, Block)]:
            self._find_transition(block)

    def _claim(self, part: Part) -> None:
        self.parts.append(part)
        self._taken.update(part.calls)

    def _flattened(self, symbols: Sequence[Symbol], axis: int) -> list[Symbol]:
        return [piece for each in symbols for piece in self._pieces.get((id(each), axis), [each])]

    def _region(
        self, result: Symbol, is_source: Callable[[Symbol], bool], after: int
    ) -> Region | None:
        """The calls later than position `after` that make `result` from one source."""
        calls: set[LayerNode] = set()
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

    def _usable(self, region: Region, merge: LayerNode, axis: int) -> bool:
        ends = (region.source, region.result, merge.outputs[0])
        symbols = (s for call in (*region.calls, merge) for s in (*call.inputs, *call.outputs))
        return (
            not self.graph.tap_in(region)
            and not has_mask(symbols)
            and len({end.dtype for end in ends}) == 1
            and keras.backend.is_float_dtype(ends[0].dtype)
            and None not in (end.shape[axis] for end in ends)
        )

    def _link(self, call: LayerNode, axis: int) -> _Link | None:
        pieces = self._flattened(call.inputs[:-1], axis)
        wanted = list(map(id, pieces))

        def is_source(symbol: Symbol) -> bool:
            return list(map(id, self._flattened([symbol], axis))) == wanted

        region = self._region(call.inputs[-1], is_source, max(map(self.graph.position, pieces)))
        return _Link(region, call, axis) if region and self._usable(region, call, axis) else None

    def _find_dense_blocks(self) -> None:
        blocks: list[list[_Link]] = []
        open_ends: dict[tuple[int, int], list[_Link]] = {}
        for call, axis in self._axes.items():
            if len(call.inputs) > 1 and (link := self._link(call, axis)):
                links = open_ends.pop((id(link.region.source), axis), [])
                blocks += [] if links else [links]
                links.append(link)
                open_ends[id(call.outputs[0]), axis] = links
        for links in sorted(blocks, key=len, reverse=True):
            regions, axis = [link.region for link in links], links[0].axis
            if len(links) == 1 and stages.as_layers(regions, axis) is None:
                continue  # one concatenation alone may well be a U-Net's skip
            block = Block(self.graph, regions, [link.concatenation for link in links], axis)
            start = self.graph.position(block.source)
            is_closed = all(self.graph.position(symbol) <= start for symbol in block.inputs)
            if is_closed and self._taken.isdisjoint(block.calls):
                self._claim(block)

    def _is_step(self, call: LayerNode) -> bool:
        is_free = call not in self._taken and not has_mask([*call.inputs, *call.outputs])
        return is_free and len(call.inputs) == len(call.outputs) == 1

    def _find_transition(self, block: Block) -> None:
        """Steps that prepare the block's output, one convolution, then dropout and a pool."""
        for first in self.graph.readers(block.result):
            run: list[LayerNode] = []
            call: LayerNode | None = first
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
                self._claim(Transition(_run_of(run), block.axis))


def _axis_of(call: LayerNode) -> int | None:
    """The axis of a concatenation, counted from the front."""
    is_op = call.is_op("Concatenate") and call.takes_only_tensors
    if not (is_op or call.is_layer(keras.layers.Concatenate)) or call.operation.axis is None:
        return None
    return int(call.operation.axis % len(call.outputs[0].shape))


def _convolves(call: LayerNode) -> bool:
    return isinstance(call.operation, keras.Layer) and hasattr(call.operation, "kernel_size")


def _in_order(calls: Iterable[LayerNode]) -> tuple[LayerNode, ...]:
    return tuple(sorted(calls, key=lambda call: call.position))


def _run_of(calls: Sequence[LayerNode]) -> Region:
    return Region(calls[0].inputs[0], tuple(calls), calls[-1].outputs[0])
