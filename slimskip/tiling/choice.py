"""Choosing between tiles of the whole model and stages, and saying why if neither will do."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from slimskip.backends.algorithms.slabs.padding import Padding
from slimskip.backends.algorithms.slabs.schedule import SlabSchedule
from slimskip.backends.algorithms.tracing.building import Unstageable
from slimskip.backends.algorithms.tracing.trace import TraceValue
from slimskip.backends.runners import TileRunner, must_be_called
from slimskip.tiling.cover import Cover
from slimskip.tiling.cover_search import (
    CoverSearch,
    Inexact,
    OverBudget,
    padding_advice,
)
from slimskip.tiling.stages import Stages

# Stages take over from exact tiles whose halos add this much, if the job repays one more trace.
_WASTEFUL = 1.1
_WORTHWHILE_BYTES = 32 * 2**20


class Limits(NamedTuple):
    """Either `sizes` by axis, or `max_bytes`, of which the results take `result_bytes(them)`."""

    sizes: Mapping[int, int]
    max_bytes: int | None
    result_bytes: Callable[[Sequence[TraceValue]], int]


class Staged(NamedTuple):
    stages: Stages
    schedule: SlabSchedule


def cover_within(search: CoverSearch, limits: Limits) -> Cover:
    if limits.max_bytes is None:
        return search.by_size(limits.sizes)
    return search.by_budget(limits.max_bytes, limits.result_bytes)


def choose(model: Any, runner: TileRunner, axes: Sequence[int], limits: Limits) -> Cover | Staged:
    try:
        search = CoverSearch(runner, runner.padding.shape, axes, None)
        cover = cover_within(search, limits)
    except (Inexact, OverBudget) as error:
        return in_stages(model, [runner], axes, limits, error)
    assert search.whole is not None
    waste = len(cover) * math.prod(cover.tile_shape) / math.prod(cover.shape)
    is_large = search.whole.peak_bytes > _WORTHWHILE_BYTES
    is_cut = len(cover) > 1 or limits.max_bytes is not None
    if is_large and (waste > _WASTEFUL or not is_cut) and not must_be_called(model):
        with contextlib.suppress(Unstageable):
            stages, room = Stages(model, [runner], axes), search.tile_bytes(cover)
            if limits.max_bytes is not None:
                room = limits.max_bytes - limits.result_bytes(stages.outputs)
            found = stages.by_size(limits.sizes) if limits.sizes else None
            if found is None or found.peak > room:
                found = stages.by_budget(room, spills=False)
            if found and (found.cost < waste or found.peak < room / 2):
                return Staged(stages, found)
        runner.trace(cover.tile_shape, axes)  # the runner keeps what its latest trace found
    search.warn_if_uncut(cover, limits.sizes)
    return cover


def in_stages(
    call: Callable[..., Any],
    runners: Sequence[TileRunner],
    axes: Sequence[int],
    limits: Limits,
    earlier: ValueError | None = None,
) -> Staged:
    """`earlier` is why tiles of the whole model would not do."""
    try:
        stages = Stages(call, runners, axes)
    except Unstageable as obstacle:
        if isinstance(earlier, OverBudget):
            raise earlier from None
        advice = obstacle.__cause__ and _advise_padding(call, runners, axes, str(obstacle))
        raise advice or Inexact(str(obstacle), len(runners)) from obstacle.__cause__
    if limits.max_bytes is None:
        stages.warn_if_uncut(schedule := stages.by_size(limits.sizes), limits.sizes)
        return Staged(stages, schedule)
    kept = limits.result_bytes(stages.outputs)
    if found := stages.by_budget(limits.max_bytes - kept, spills=True):
        return Staged(stages, found)
    least = kept + stages.least_bytes(limits.max_bytes - kept)
    if isinstance(earlier, OverBudget) and earlier.least_bytes <= least:
        raise earlier
    raise OverBudget(least, kept, "smallest slabs", "A narrow `halo=`", limits.max_bytes)


def _advise_padding(
    call: Callable[..., Any], runners: Sequence[TileRunner], axes: Sequence[int], failure: str
) -> ValueError | None:
    paddings, shape = [runner.padding for runner in runners], runners[0].padding.shape

    def takes(multiples: Mapping[int, int]) -> bool:
        for runner, own in zip(runners, paddings, strict=True):
            runner.padding = Padding(own.shape, multiples if len(own.shape) == len(shape) else {})
        with contextlib.suppress(Unstageable):
            return bool(Stages(call, runners, axes))
        return False

    return padding_advice(shape, axes, takes, failure)
