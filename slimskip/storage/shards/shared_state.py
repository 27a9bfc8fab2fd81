"""The part of a loader that its copies in DataLoader's worker processes must all see.

Each worker counts the passes it has begun, and works out its epoch from that count and the last
`set_epoch`. Workers of one pass never read each other's counts, so any of them may start first.
"""

import contextlib
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_WORKERS = 256
# The memory starts with an anchor of three numbers: a count of passes, and the epoch and the batch
# at which the pass after those starts.
_ANCHOR = 3


class SharedState:
    def __init__(self, shards: int) -> None:
        self._memory = _zeros(_ANCHOR + MAX_WORKERS + shards)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        memory = self._memory = attributes["_memory"]
        # A plain copy of a shared tensor is private, and workers could not advance its epoch.
        if self.reaches_workers and not memory.is_shared():
            self._memory = _zeros(len(memory))
            np.asarray(self._memory)[:] = np.asarray(memory)

    @property
    def reaches_workers(self) -> bool:
        return not isinstance(self._memory, np.ndarray)

    @property
    def stamps(self) -> NDArray[np.int64]:
        """For each shard, the stamp of its file when its checksum was last tested."""
        return np.asarray(self._memory)[_ANCHOR + MAX_WORKERS :]

    @property
    def _passes(self) -> NDArray[np.int64]:
        return np.asarray(self._memory)[_ANCHOR : _ANCHOR + MAX_WORKERS]

    def _start_after(self, passes: int) -> tuple[int, int]:
        anchor, epoch, batch = np.asarray(self._memory)[:_ANCHOR].tolist()
        # A worker with fewer passes than the anchor is starting a pass that was abandoned.
        return (epoch + passes - anchor, 0) if passes > anchor else (epoch, batch)

    @property
    def next_start(self) -> tuple[int, int]:
        """The epoch and the first batch of the next pass."""
        return self._start_after(int(self._passes.max()))

    def set_next_start(self, epoch: int, batch: int) -> None:
        np.asarray(self._memory)[:_ANCHOR] = self._passes.max(), epoch, batch

    def begin_pass(self, worker: int = 0, workers: int = 1) -> tuple[int, int]:
        passes = int(self._passes[worker])
        start = self._start_after(passes)
        self._passes[worker] = passes + 1
        if worker == 0:
            self._passes[workers:] = passes + 1  # a later pass may have more workers
        return start


def _zeros(count: int) -> Any:
    if torch := sys.modules.get("torch"):
        with contextlib.suppress(RuntimeError):  # no shared memory, and so no workers either
            return torch.zeros(count, dtype=torch.int64, device="cpu").share_memory_()
    return np.zeros(count, np.int64)
