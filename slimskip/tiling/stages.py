"""Recording a model on its whole input, scheduling its stages, and running them."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from slimskip.backends.algorithms.slabs.executor import Execution, Index, SlabStore, index_of
from slimskip.backends.algorithms.slabs.program import Box, SlabNode, shape_of
from slimskip.backends.algorithms.slabs.schedule import Scheduler, SlabRequest, SlabSchedule
from slimskip.backends.algorithms.slabs.spilling import ArrayInFile
from slimskip.backends.algorithms.tracing.building import refusals
from slimskip.backends.algorithms.tracing.trace import TraceValue
from slimskip.backends.frameworks import warn
from slimskip.backends.runners import TileRunner
from slimskip.backends.structures import rebuild
from slimskip.tiling.cover_search import OVERHEAD_BYTES, is_worth_a_warning
from slimskip.tiling.results import Delivery

# How much slower giving up cuts may make a run: to save memory, and to keep off the disk.
_FOR_MEMORY, _FOR_NO_FILES = 1.25, 1.5


class _Input:
    def __init__(self, runner: TileRunner) -> None:
        self._runner = runner

    def __getitem__(self, index: Index) -> Any:
        return self._runner.read(index)


class Stages:
    """`runners` has one for each input, the image's first. Making this raises `Unstageable`."""

    def __init__(
        self, call: Callable[..., Any], runners: Sequence[TileRunner], axes: Sequence[int]
    ) -> None:
        self._runners, self._runner = runners, runners[0]
        self._recorded = self._runner.record(call, runners, axes)
        self._scheduler = Scheduler(self._recorded.program, on_cpu=self._runner.runs_on_host)
        self.outputs = [
            TraceValue(node.shape, node.nbytes, dict(node.lines))
            for node in self._recorded.program.outputs
        ]

    def by_size(self, sizes: Mapping[int, int]) -> SlabSchedule:
        shape = self._runner.padding.shape
        shares = {axis: min(1, size / shape[axis]) for axis, size in sizes.items()}
        return self._scheduler.schedule(SlabRequest(0, _FOR_MEMORY, shares=shares))

    def warn_if_uncut(self, schedule: SlabSchedule, sizes: Mapping[int, int]) -> None:
        shape, causes = self._runner.padding.shape, refusals(self._recorded.program)
        if causes and is_worth_a_warning(schedule.peak, sizes, shape):
            largest = max(causes, key=lambda node: node.nbytes)
            if schedule.peak > self.by_size({}).peak / 2:
                warn(f"`tiled` saves little memory, because {causes[largest]}. That op runs whole.")

    def by_budget(self, max_bytes: int, *, spills: bool) -> SlabSchedule | None:
        request = SlabRequest(max(max_bytes - OVERHEAD_BYTES, 1), _FOR_NO_FILES)
        for each in (request, request._replace(spills=True))[: 1 + spills]:
            if (schedule := self._scheduler.schedule(each)).peak <= request.max_bytes:
                return schedule
        return None

    def least_bytes(self, too_few: int) -> int:
        request = SlabRequest(max(too_few - OVERHEAD_BYTES, 1), _FOR_NO_FILES, spills=True)
        return self._scheduler.least_bytes(request) + OVERHEAD_BYTES

    def run(self, schedule: SlabSchedule, delivery: Delivery, scratch: Any) -> Any:
        program, inputs, given, structure = self._recorded
        readers: dict[SlabNode, Any] = {
            node: _Input(runner) if node.lines else runner.read(index_of(node.box))
            for node, runner in zip(inputs, self._runners, strict=True)
        }
        ends = [output.shape_without(self._runner.padding.added) for output in self.outputs]
        with contextlib.ExitStack() as stack:

            def spill(shape: Sequence[int], dtype: Any) -> SlabStore | None:
                on_host = scratch is None and not self._runner.runs_on_host
                return None if on_host else ArrayInFile(shape, dtype, scratch, stack)

            def hand_on(node: SlabNode, slab: Box, part: Any) -> None:
                number = program.outputs.index(node)
                pairs = zip(slab, ends[number], strict=True)
                target = tuple((a, max(a, min(b, end))) for (a, b), end in pairs)
                results[number].add(part, tuple(map(slice, shape_of(target))), index_of(target))

            execution = Execution(program, schedule, {**readers, **given})
            stack.enter_context(self._runner.running())
            bar = delivery.bar(stack, len(execution))
            results = delivery.open(stack, self._runner, structure, self.outputs)
            ops = stack.enter_context(self._runner.slab_ops(spill))
            execution.forward(ops, hand_on, bar.update)
            return rebuild(structure, (result.finish() for result in results))
