"""`ShardLoader`: shuffled batches from a shard set of any size."""

import functools
import sys
import zlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from slimskip.backends.frameworks import warn
from slimskip.files import PathLike
from slimskip.layers.checks import check_count
from slimskip.storage.shards import adapters
from slimskip.storage.shards.batches import BufferPool, prefetched
from slimskip.storage.shards.index import read_index
from slimskip.storage.shards.order import EpochOrder, Schedule
from slimskip.storage.shards.reader import read_samples
from slimskip.storage.shards.shared_state import MAX_WORKERS, SharedState
from slimskip.storage.tensors import FrameworkName, TensorMaker, resolve_framework
from slimskip.storage.views import View, contiguous_strides

Batch = dict[str, Any]


class ShardLoader:
    """Iterate over a shard set in batches, each a dict with one array per field.

    A batch comes from randomly chosen shards and is shuffled within. Each sample comes once per
    epoch, in an order set by `seed` and the epoch, and each pass advances the epoch. It can be the
    dataset of `torch.utils.data.DataLoader(loader, batch_size=None)`, with any number of workers.

    Args:
        shuffle: False gives the samples in the order written.
        fields: read only these.
        framework: "torch", "tensorflow" or "keras" for their tensors instead of NumPy arrays.
        prefetch: how many batches are read ahead, each in a thread of its own.
        rank, world_size: this process's share. They default to those of torch.distributed if it
            is initialized, else to 0 and 1.
        verify: test each shard's checksum when it is first read, and again if the file changes.
        drop_last: leave out a last batch that would be short.

    Attributes:
        num_samples: samples that this rank gets in an epoch.
        dropped_samples: samples that no rank gets in an epoch.
    """

    def __init__(
        self,
        folder: PathLike,
        batch_size: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        fields: Sequence[str] | None = None,
        framework: FrameworkName | None = None,
        prefetch: int = 2,
        rank: int | None = None,
        world_size: int | None = None,
        verify: bool = True,
        drop_last: bool = False,
    ) -> None:
        batch_size = check_count("batch_size", batch_size)
        seed = check_count("seed", seed, 0, 2**64 - 1)
        self._prefetch = check_count("prefetch", prefetch, 0, 64)
        self._framework = resolve_framework(framework)
        self._verify = verify
        rank, world_size = _resolve_share(rank, world_size)
        self._index = index = read_index(Path(folder))
        for shard in index.shards:
            index.check_size(shard)
        self._fields = adapters.choose_fields(index.fields, fields)
        if self._framework != "torch":
            for field in self._fields.values():
                field.dtype.for_numpy()  # say now, not mid-pass, if ml_dtypes is needed
        counts = np.array([shard.samples for shard in index.shards], np.int64)
        self._schedule = Schedule(
            counts, batch_size, seed, bool(shuffle), rank, world_size, bool(drop_last)
        )
        self.num_samples = self._schedule.samples_per_rank
        self.dropped_samples = self._schedule.dropped
        self._report_split()
        rows = self._schedule.size_of(0)
        self._pools = {
            name: BufferPool(rows * field.nbytes, spares=self._prefetch + 2)
            for name, field in self._fields.items()
        }
        adapters.register_with_torch(type(self))
        self._state = SharedState(len(counts))
        self._under_way: list[int] | None = None  # the epoch, and the batches handed out

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        adapters.register_with_torch(type(self))  # it may have come from another process

    def _report_split(self) -> None:
        samples, ranks = self._index.samples, self._schedule.world_size
        if not self.num_samples and self._schedule.drop_last:
            raise ValueError(
                f"{self._index.folder}: Its {samples} samples fill no batch on each of {ranks} "
                f"ranks. Received: batch_size={self._schedule.batch_size}, drop_last=True"
            )
        if not self.num_samples:
            raise ValueError(
                f"{self._index.folder}: Its {samples} samples are too few to give each rank one. "
                f"Received: world_size={ranks}"
            )
        if self.dropped_samples and not self._schedule.drop_last:
            warn(
                f"{self._index.folder}: {samples:,} samples do not split evenly over {ranks} "
                f"ranks, so each epoch leaves out {self.dropped_samples}."
            )

    @property
    def epoch(self) -> int:
        """The epoch of the next pass."""
        return self._state.next_start[0]

    def set_epoch(self, epoch: int, batch: int = 0) -> None:
        """Make the next pass that of `epoch`, less its first `batch` batches."""
        epoch = check_count("epoch", epoch, 0, 2**32 - 1)
        self._state.set_next_start(epoch, check_count("batch", batch, 0, len(self)))
        self._under_way = None

    def state_dict(self) -> dict[str, int]:
        """The position after the last batch that this object handed out, as plain values."""
        epoch, batch = self._state.next_start
        if self._under_way and self._under_way[0] + 1 == epoch and self._under_way[1] < len(self):
            epoch, batch = self._under_way
        return {"epoch": epoch, "batch": batch, **self._settings()}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next pass continue from `state_dict()`, of this or any other rank."""
        settings, state = self._settings(), {"drop_last": False, **state}
        if not {"epoch", "batch"} <= state.keys() or any(
            state.get(k) != settings[k] for k in settings
        ):
            raise ValueError(
                f"The state must come from a loader with the same order: {settings}. To change "
                f"these, call `set_epoch` instead. Received: {dict(state)}"
            )
        self.set_epoch(state["epoch"], state["batch"])

    def _settings(self) -> dict[str, int]:
        schedule = self._schedule
        keys = ("seed", "shuffle", "batch_size", "drop_last")
        settings = {key: getattr(schedule, key) for key in keys}
        shard_sizes = zlib.crc32(schedule.counts.astype("<i8").tobytes())
        return {**settings, "world_size": schedule.world_size, "shard_sizes": shard_sizes}

    def __len__(self) -> int:
        """The batches in a whole epoch, with a short last one unless `drop_last` is set."""
        return self._schedule.batches

    def __iter__(self) -> Iterator[Batch]:
        worker, workers = adapters.torch_worker()
        if not workers:
            return self._pass(self._framework)
        if not self._state.reaches_workers or workers > MAX_WORKERS:
            raise RuntimeError(
                "In DataLoader workers, a ShardLoader must have been made after `import torch`, "
                f"and there may be at most {MAX_WORKERS} of them. Received: num_workers={workers}"
            )
        # Not left to the first batch: a worker that is never asked for one must advance too.
        epoch, first = self._state.begin_pass(worker, workers)
        read = functools.partial(self._read, EpochOrder(self._schedule, epoch), self._framework)
        return map(read, range(first + worker, len(self), workers))  # DataLoader does the prefetch

    def _pass(self, framework: FrameworkName) -> Generator[Batch, None, None]:
        epoch, first = self._state.begin_pass()
        position = self._under_way = [epoch, first]

        def count(batch: Batch) -> Batch:
            position[1] += 1
            return batch

        read = functools.partial(self._read, EpochOrder(self._schedule, epoch), framework)
        yield from map(count, prefetched(read, range(first, len(self)), self._prefetch))

    def _read(self, order: EpochOrder, framework: FrameworkName, number: int) -> Batch:
        size = self._schedule.size_of(number)
        leases = {n: self._pools[n].lease(size * f.nbytes) for n, f in self._fields.items()}
        targets = {n: leases[n].reshape(size, f.nbytes) for n, f in self._fields.items()}
        stamps = self._state.stamps
        for shard, samples, rows in order.reads(number):
            verified = int(stamps[shard]) if self._verify else None
            listed = self._index.shards[shard]
            stamps[shard] = read_samples(self._index, listed, samples, targets, rows, verified)
        make_tensor, batch = TensorMaker(framework), {}
        for name, field in self._fields.items():
            shape, lease = (size, *field.shape), leases[name]
            strides = contiguous_strides(shape, field.dtype.size)
            batch[name] = make_tensor(View(field.dtype, lease.ctypes.data, shape, strides, lease))
        return batch

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(
            "A ShardLoader is iterated, not indexed. For torch's DataLoader, make it with "
            f'framework="torch" and pass batch_size=None to the DataLoader. Received: {index!r}'
        )

    def to_tf_dataset(self, x: Any = None, y: Any = None, sample_weight: Any = None) -> Any:
        """A `tf.data.Dataset` of this loader's batches; each pass over it advances the epoch.

        Its elements are dicts of all fields, or, if `x` is given, tuples as Keras takes them.
        Each argument is a field's name, or a list or dict of names.
        """
        arrange = adapters.arranger(self._fields, x, y, sample_weight)
        resumes = self._state.next_start[1] > 0
        return adapters.tf_dataset(
            lambda: self._pass("numpy"),
            self._fields,
            arrange,
            length=None if resumes else len(self),
            already_split=self._schedule.world_size > 1,
        )

    def to_keras(self, x: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """A `keras.utils.PyDataset` for `fit`, `evaluate` and `predict` on any backend.

        Each argument is a field's name, or a list or dict of names. Pass `shuffle=False` to `fit`:
        the loader shuffles, and can read ahead only if batches are asked for in order.
        """
        arrange = adapters.arranger(self._fields, x, y, sample_weight)

        def open_epoch() -> adapters.ReadBatch:
            if batch := self._state.next_start[1]:
                raise ValueError(
                    "Keras starts at the beginning of an epoch; call `set_epoch(epoch)` first. "
                    f"Received: batch={batch}"
                )
            order = EpochOrder(self._schedule, self.epoch)
            return lambda number: arrange(self._read(order, "numpy", number))

        return adapters.keras_dataset(self, open_epoch, self._prefetch)


def _resolve_share(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            return distributed.get_rank(), distributed.get_world_size()
        return 0, 1
    if world_size is None or (rank is None and world_size != 1):
        raise ValueError(
            f"Pass both `rank` and `world_size`. Received: rank={rank}, world_size={world_size}"
        )
    world_size = check_count("world_size", world_size)
    return check_count("rank", rank or 0, 0, world_size - 1), world_size
