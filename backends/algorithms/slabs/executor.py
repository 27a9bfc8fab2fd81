"""Running a schedule, forward and backward."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from slimskip.backends.algorithms.slabs.program import (
    Box,
    NodePart,
    Program,
    SlabNode,
    shape_of,
    size_of,
)
from slimskip.backends.algorithms.slabs.schedule import SlabSchedule
from slimskip.backends.algorithms.slabs.stages import Counts, SlabStage
from slimskip.backends.algorithms.slabs.windows import follow
from slimskip.backends.protocols.types import Tensor

Index = tuple[slice, ...]


class SlabStore(Protocol):
    """A whole tensor, wherever it is kept."""

    def __getitem__(self, index: Index) -> Tensor: ...

    def __setitem__(self, index: Index, part: Tensor) -> None: ...


class SlabOps(Protocol):
    def make_room(self, latest: Tensor) -> None:
        """Called between ops, with the result of the last."""

    def new_store(self, node: SlabNode, like: Tensor, is_spilled: bool) -> SlabStore:
        """Room for all of `node`, of which `like` is a slab."""

    def stack(self, parts: list[Tensor], /) -> Tensor: ...

    def maximum(self, first: Tensor, second: Tensor) -> Tensor: ...

    def minimum(self, first: Tensor, second: Tensor) -> Tensor: ...


class GradientOps(SlabOps, Protocol):
    def tracking(self) -> AbstractContextManager[object]:
        """Ops inside it can be differentiated."""

    def tracked(self, tensor: Tensor) -> Tensor: ...

    def gradients(
        self, result: Tensor, upstream: Tensor, leaves: Sequence[Tensor]
    ) -> Sequence[Tensor | None]:
        """`upstream` may need broadcasting."""

    def add_into(self, total: Tensor | None, like: Tensor, index: Index, part: Tensor) -> Tensor:
        """total[index] += part, where None stands for zeros in the shape of `like`."""


class Execution:
    """One forward pass. `stores` has the given tensors, and gains those at the cuts."""

    def __init__(
        self, program: Program, schedule: SlabSchedule, stores: Mapping[SlabNode, SlabStore]
    ) -> None:
        self._program, self.stores = program, dict(stores)
        roots = {program.nodes[at]: counts for at, counts in schedule.slabs.items()}
        self._stages = [(SlabStage.of(program, x, roots), *counts) for x, counts in roots.items()]
        self._spilled = {program.nodes[at] for at in schedule.spilled}

    def __len__(self) -> int:
        return sum(math.prod(counts) for _, counts, _ in self._stages)

    def forward(
        self,
        ops: SlabOps,
        hand_on: Callable[[SlabNode, Box, Tensor], None] | None = None,
        on_slab: Callable[[], object] = lambda: None,
    ) -> None:
        """Without `hand_on`, the outputs stay in `stores`, and so does all that backward needs."""
        outputs = self._program.outputs
        last_reader = {x: stage for stage, _, _ in self._stages for x in stage.sources}
        kept = set(outputs).union(*(x.sources for x, _, _ in self._stages if x.root.needs_gradient))
        for stage, counts, _ in self._stages:
            root, parts = stage.root, self._parts(ops, stage, counts, on_slab)
            if root.reduction is not None:
                self.stores[root] = _merge(ops, root, parts)
            elif hand_on is not None and root in outputs:
                for slab, part in parts:
                    hand_on(root, slab, part)
                    del part  # before the next slab needs the room
            else:
                self._fill(ops, root, parts)
            for source in stage.sources:
                if last_reader[source] is stage and source not in kept and source.run:
                    del self.stores[source]

    def _parts(
        self, ops: SlabOps, stage: SlabStage, counts: Counts, on_slab: Callable[[], object]
    ) -> Iterator[tuple[Box, Tensor]]:
        for slab in stage.slabs(counts):
            yield slab, _run(ops, stage.nodes, slab, self._read)
            on_slab()

    def _fill(self, ops: SlabOps, root: SlabNode, parts: Iterator[tuple[Box, Tensor]]) -> None:
        for slab, part in parts:
            if slab == root.box and root not in self._spilled:
                self.stores[root] = part
                continue
            if root not in self.stores:
                self.stores[root] = ops.new_store(root, part, root in self._spilled)
            self.stores[root][index_of(slab)] = part
            del part

    def _read(self, node: SlabNode, box: Box) -> Tensor:
        is_all = not node.lines and box == node.box
        return self.stores[node] if is_all else self.stores[node][index_of(box)]

    def backward(
        self, ops: GradientOps, gradients: dict[SlabNode, Tensor], *, keeps: bool
    ) -> dict[SlabNode, Tensor]:
        """From the outputs' `gradients` to the given tensors'. It frees the cuts unless `keeps`."""
        stores = self.stores
        self.stores = dict(stores) if keeps else stores
        try:
            for stage, _, counts in reversed(self._stages):
                # Its readers have had their turn. A variance's gradient still needs the mean.
                result = self.stores.pop(stage.root, None)
                result = result if stage.root.reduction else None
                if (upstream := gradients.pop(stage.root, None)) is not None:
                    for slab in stage.slabs(counts):
                        self._slab_backward(ops, stage, slab, result, upstream, gradients)
                del upstream
        finally:
            self.stores = stores
        return gradients

    def _slab_backward(
        self,
        ops: GradientOps,
        stage: SlabStage,
        slab: Box,
        result: Tensor,
        upstream: Tensor,
        gradients: dict[SlabNode, Tensor],
    ) -> None:
        leaves: dict[SlabNode, tuple[Box, Tensor]] = {}

        def read(node: SlabNode, box: Box) -> Tensor:
            if not node.needs_gradient:
                return self._read(node, box)
            leaves[node] = box, ops.tracked(self._read(node, box))
            return leaves[node][1]

        root = stage.root
        with ops.tracking():
            if root.reduction is None:
                made = _run(ops, stage.nodes, slab, read, is_read=False)
            elif len(stage.nodes) > 1:
                made = _run(ops, stage.nodes[:-1], slab, read)
            else:
                made = read(stage.domain, slab)
        if root.reduction is None:
            upstream = upstream[index_of(slab)]
        elif root.reduction.kind == "moments":
            count = math.prod(stage.domain.shape[dim] for dim in root.reduction.dims)
            of_mean, of_variance = upstream / count
            upstream = made - result[0]
            upstream *= 2 * of_variance
            upstream += of_mean
        found = ops.gradients(made, upstream, [leaf for _, leaf in leaves.values()])
        for (node, (box, _)), part in zip(leaves.items(), found, strict=True):
            if part is not None:
                total = gradients.get(node)
                gradients[node] = ops.add_into(total, self.stores[node], index_of(box), part)


def _run(
    ops: SlabOps,
    nodes: Sequence[SlabNode],
    slab: Box,
    read: Callable[[SlabNode, Box], Tensor],
    is_read: bool = True,
) -> Tensor:
    """One `slab` of the last of `nodes`."""
    wanted, frames = follow(nodes, slab)
    last_reader = {each: node for node in nodes for each in node.inputs}
    held: dict[SlabNode, tuple[Box, Tensor]] = {}
    for node in nodes:
        frame, root = frames[node], nodes[-1]
        for each in node.inputs:
            if each not in held:
                held[each] = wanted[each], read(each, wanted[each])
        given = [_crop(*held[x], box) for x, box in zip(node.inputs, frame.inputs, strict=True)]
        held = {each: part for each, part in held.items() if last_reader[each] is not node}
        assert node.run is not None
        asked = NodePart(shape_of(frame.made), frame.padding, is_read or node is not root)
        held[node] = frame.made, node.run(given, asked)
        del given
        ops.make_room(held[node][1])
        if node.links and tuple(held[node][1].shape) != asked.shape:
            raise RuntimeError(
                f"A slab should have the shape {asked.shape}. Please report this. Received: "
                f"{tuple(held[node][1].shape)} from {node.where}"
            )
    return held[root][1] if root.reduction else _crop(*held[root], slab)


def _crop(box: Box, tensor: Tensor, wanted: Box) -> Tensor:
    if wanted == box:
        return tensor
    pairs = zip(wanted, box, strict=True)
    return tensor[tuple(slice(a - origin, b - origin) for (a, b), (origin, _) in pairs)]


def index_of(box: Box) -> Index:
    return tuple(slice(*span) for span in box)


def _merge(ops: SlabOps, node: SlabNode, parts: Iterator[tuple[Box, Tensor]]) -> Tensor:
    """Moments are merged as by Chan, Golub and LeVeque (1979), so a large mean does no harm."""
    assert node.reduction is not None
    kind, (slab, total) = node.reduction.kind, next(parts)
    seen = size_of(slab)
    for slab, part in parts:
        seen += size_of(slab)
        if kind == "moments":
            share, step = size_of(slab) / seen, part[0] - total[0]
            variance = total[1] + share * (part[1] - total[1] + (1 - share) * step * step)
            total = ops.stack([total[0] + share * step, variance])
        elif kind == "sum":
            total = total + part
        else:
            total = (ops.maximum if kind == "max" else ops.minimum)(total, part)
    return total
