"""From an expression to a list of steps on matrices, whose inputs are the only tensors that exist.

Views, stacks and other moves of rows are applied to those inputs instead. So a stack of like chains
becomes one chain, on the stack of their inputs.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from slimskip.backends.algorithms.loss.cross_entropy import chunk_rows
from slimskip.backends.algorithms.rows.expression import (
    ChunkOp,
    Existing,
    NotRowWise,
    RowNode,
    Rows,
    RowView,
    Site,
)

MOST_STEPS = 64
_ROWS_FOR_A_LARGE_HEAD = 256  # each chunk reads all of the head, which fewer would not repay


class ProgramInput(NamedTuple):
    """Either one tensor that every chunk reads, or `rows` of the concatenation of `parts`."""

    parts: Sequence[Existing]
    rows: Rows | None
    is_tracked: bool


class Instruction(NamedTuple):
    """`reads` are the numbers of earlier lines. An input is a line with no step."""

    step: ChunkOp | None
    reads: tuple[int, ...] = ()
    row_bytes: int = 0
    flops: int = 0  # for each row


class _Piece(NamedTuple):
    """The result's rows `places` are made from this window."""

    places: Rows
    window: RowView


class RowProgram:
    """Makes `window`, row by row. Making it raises `NotRowWise` if the rows are too unlike."""

    def __init__(self, window: RowView, on_cpu: bool) -> None:
        self.count, self.on_cpu = window.rows.size, on_cpu
        self.lines: list[Instruction] = []
        self.inputs: dict[int, ProgramInput] = {}  # by line
        self.nodes: set[RowNode] = set()
        self._last: RowView | Existing = window
        self._numbers: dict[Hashable, int] = {}
        self._line_of([_Piece(np.arange(self.count), window._replace(rows=window.rows.ravel()))])

    @property
    def sites(self) -> frozenset[Site]:
        return frozenset().union(*(node.sites for node in self.nodes))

    @property
    def wide_bytes(self) -> int:
        """Of the widest tensor, if it were whole."""
        return self.count * max(line.row_bytes for line in self.lines)

    @property
    def copies(self) -> int:
        """About how many tensors of that size backward needs at once, with the gradients."""
        widest = self.wide_bytes // self.count
        products = [line for line in self.lines if line.flops and 4 * line.row_bytes > widest]
        return 1 + 2 * len(products)

    def chunk_rows(self, copies: int) -> int:
        """The rows in a chunk, for a pass that holds so many wide tensors."""
        return min(chunk_rows_at(max(self.sites), copies, on_cpu=self.on_cpu), self.count)

    def drop_last(self, *names: str) -> bool:
        """Take off the last step, if it is one of these and follows the step before it."""
        step, reads, *_ = self.lines[-1]
        is_dropped = bool(step and step.name in names and reads == (len(self.lines) - 2,))
        if is_dropped:
            self.lines.pop()
        return is_dropped

    def unread_sources(self) -> list[Any]:
        """Those that gradients would reach in plain code, although no row is made from them."""
        found, seen, waiting = {}, set(), [self._last]
        while waiting:
            if isinstance(each := waiting.pop(), Existing):
                found[each.source.identity] = each.source
            elif each.is_tracked and (node := each.node) not in seen:
                seen.add(node)
                waiting += [*node.operands, *(window for _, window in node.copies)]
                waiting += [each._replace(node=node.earlier)] if node.earlier else []
        read = {part.source.identity for each in self.inputs.values() for part in each.parts}
        return [source for identity, source in found.items() if identity not in read]

    def _add(self, key: Hashable, line: Instruction) -> int:
        if len(self.lines) > MOST_STEPS:
            raise NotRowWise
        self._numbers[key] = len(self.lines)
        self.lines.append(line)
        return len(self.lines) - 1

    def _line_of(self, pieces: Sequence[_Piece]) -> int:
        pieces = [found for piece in pieces for found in self._computed(piece)]
        windows = [piece.window for piece in pieces]
        node, _, start, width, is_tracked = windows[0]
        if len({_kind_of(window) for window in windows}) > 1:
            raise NotRowWise
        where = tuple((x.node, x.rows.tobytes(), places.tobytes()) for places, x in pieces)
        if (key := (where, is_tracked)) not in self._numbers:
            assert node.step is not None
            reads = tuple(self._operand(pieces, at) for at in range(len(node.operands)))
            flops = 0 if node.step.run else 2 * node.operands[1].shape[0] * node.width  # type: ignore[union-attr, index]
            self._add(key, Instruction(node.step, reads, node.width * node.itemsize, flops))
        if width == node.width:
            return self._numbers[key]
        columns = ChunkOp("columns", None, lambda chunk: chunk[:, start : start + width])
        return self._add(None, Instruction(columns, (self._numbers[key],)))

    def _computed(self, piece: _Piece) -> Iterator[_Piece]:
        """The same rows, traced back through all copies to the nodes that compute them."""
        waiting = [piece]
        while waiting:
            places, window = waiting.pop()
            self.nodes.add(window.node)
            if window.node.step is not None:
                yield _Piece(places, window)
                continue
            origins, which, rows = self._origins(window.node)
            which, rows = which[window.rows], rows[window.rows]
            order = np.argsort(which, kind="stable")
            for chosen in np.split(order, np.flatnonzero(np.diff(which[order])) + 1)[::-1]:
                if (origin := origins[which[chosen[0]]]) is None:
                    raise NotRowWise
                start, is_tracked = origin.start + window.start, origin.is_tracked
                found = RowView(
                    origin.node, rows[chosen], start, window.width, is_tracked and window.is_tracked
                )
                waiting.append(_Piece(places[chosen], found))

    def _origins(self, node: RowNode) -> tuple[list[RowView | None], Rows, Rows]:
        """The windows that its rows are copied from, which one each row has, and its row there."""
        versions, first = [], node
        while first.step is None:
            versions.append(first)
            if first.earlier is None:
                break
            first = first.earlier
        self.nodes.update(versions)
        rows, which = np.arange(node.count), np.zeros(node.count, np.int64)
        origins = [RowView(first, rows, 0, first.width, True) if first.step else None]
        for places, window in (copy for each in reversed(versions) for copy in each.copies):
            which[places], rows[places] = len(origins), window.rows
            origins.append(window)
        return origins, which, rows

    def _operand(self, pieces: Sequence[_Piece], at: int) -> int:
        operands: list[Any] = [piece.window.node.operands[at] for piece in pieces]
        is_tracked = pieces[0].window.is_tracked
        if isinstance(operands[0], RowView):
            inner = (
                _Piece(
                    places,
                    x._replace(rows=x.rows[own.rows], is_tracked=is_tracked and x.is_tracked),
                )
                for (places, own), x in zip(pieces, operands, strict=True)
            )
            return self._line_of(list(inner))
        if operands[0].rows is None:
            found = ProgramInput(operands[:1], None, is_tracked)
        else:
            rows, first = np.empty(self.count, np.int64), 0
            for (places, own), given in zip(pieces, operands, strict=True):
                rows[places] = first + given.rows[own.rows]
                first += int(given.rows.max()) + 1
            found = ProgramInput(operands, rows, is_tracked)
        self.inputs[number := self._add(None, Instruction(None))] = found
        return number


def chunk_rows_at(site: Site, copies: int, *, on_cpu: bool) -> int:
    rows = chunk_rows(site.width * copies, site.inner, on_cpu=on_cpu)
    return max(rows, min(site.inner // 2, _ROWS_FOR_A_LARGE_HEAD))


def _kind_of(window: RowView) -> tuple[object, ...]:
    """Equal for windows that one line can make. What every chunk reads must be the same tensor."""
    node, operands = window.node, []
    for each in node.operands:
        is_whole = isinstance(each, Existing) and each.rows is None
        operands.append((each.source.identity, each.shape) if is_whole else type(each))  # type: ignore[union-attr]
    assert node.step is not None
    return node.step.signature, tuple(operands), node.width, window.start, window.is_tracked
