"""Which samples make up each batch: a pure function of the seed, the epoch and the rank.

An epoch is one stream: the shards in random order, and the samples of each in random order. It is
cut into batches that go to the ranks in turn. The last round is cut evenly.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from slimskip.storage.shards.reader import Rows

_SHARDS, _SAMPLES, _ROWS = range(3)


@dataclass(frozen=True)
class Schedule:
    counts: Rows  # samples in each shard
    batch_size: int
    seed: int
    shuffle: bool
    rank: int
    world_size: int
    drop_last: bool = False

    @functools.cached_property
    def samples_per_rank(self) -> int:
        share = int(self.counts.sum()) // self.world_size
        return share - share % self.batch_size if self.drop_last else share

    @property
    def dropped(self) -> int:
        return int(self.counts.sum()) - self.samples_per_rank * self.world_size

    @property
    def batches(self) -> int:
        return -(-self.samples_per_rank // self.batch_size)

    def size_of(self, batch: int) -> int:
        return min(self.batch_size, self.samples_per_rank - batch * self.batch_size)


class EpochOrder:
    def __init__(self, schedule: Schedule, epoch: int) -> None:
        self.schedule, self.epoch = schedule, epoch
        self._shards = self._shard_order()
        self._ends = np.cumsum(schedule.counts[self._shards])
        self._recent: tuple[int, Rows] | None = None

    def _permutation(self, count: int, purpose: int, number: int) -> Rows:
        if not self.schedule.shuffle:
            return np.arange(count, dtype=np.int64)
        # NumPy keeps a bit generator's stream the same across releases, but not `permutation`.
        seeds = np.random.SeedSequence(self.schedule.seed, spawn_key=(self.epoch, purpose, number))
        return np.argsort(np.random.PCG64(seeds).random_raw(count), kind="stable")

    def _shard_order(self) -> Rows:
        counts = self.schedule.counts
        order = self._permutation(len(counts), _SHARDS, 0)
        if not self.schedule.shuffle:
            return order
        # A short shard goes last, or every batch after it would straddle one more file. But if the
        # end of the epoch is dropped, full shards go there. Otherwise the short shard's samples
        # would be dropped in every epoch.
        is_full = counts[order] == counts.max()
        full, short = order[is_full], order[~is_full]
        cut = max(0, len(full) - -(-self.schedule.dropped // int(counts.max())))
        return np.concatenate([full[:cut], short, full[cut:]])

    def _sample_order(self, shard: int) -> Rows:
        recent = self._recent  # many batches in a row may come from one large shard
        if recent is None or recent[0] != shard:
            count = int(self.schedule.counts[shard])
            recent = self._recent = shard, self._permutation(count, _SAMPLES, shard)
        return recent[1]

    def reads(self, batch: int) -> Iterator[tuple[int, Rows, Rows]]:
        """For each shard in the batch: its number, its samples (ascending), and their rows."""
        schedule = self.schedule
        size = schedule.size_of(batch)
        first = batch * schedule.batch_size * schedule.world_size + schedule.rank * size
        rows = self._permutation(size, _ROWS, batch * schedule.world_size + schedule.rank)
        position = int(np.searchsorted(self._ends, first, side="right"))
        done = 0
        while done < size:
            shard = int(self._shards[position])
            available = int(schedule.counts[shard])
            skip = first + done - (int(self._ends[position]) - available)
            count = min(available - skip, size - done)
            if count == available:
                samples = np.arange(count, dtype=np.int64)
            else:
                samples = np.sort(self._sample_order(shard)[skip : skip + count])
            yield shard, samples, rows[done : done + count]
            position, done = position + 1, done + count
