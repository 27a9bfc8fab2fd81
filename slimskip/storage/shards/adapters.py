"""What torch's DataLoader, tf.data and Keras each need from a `ShardLoader`."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from slimskip.backends.frameworks import require
from slimskip.storage.shards.batches import prefetched
from slimskip.storage.shards.index import Field

Arrange = Callable[[Mapping[str, Any]], Any]
ReadBatch = Callable[[int], Any]


class Epochs(Protocol):
    @property
    def epoch(self) -> int: ...
    def set_epoch(self, epoch: int) -> None: ...
    def __len__(self) -> int: ...


def choose_fields(fields: dict[str, Field], names: Sequence[str] | None) -> dict[str, Field]:
    chosen = list(fields) if names is None else [names] if isinstance(names, str) else list(names)
    if not chosen or any(not isinstance(name, str) or name not in fields for name in chosen):
        raise ValueError(f"Choose among the fields {list(fields)}. Received: {names!r}")
    return {name: fields[name] for name in chosen}


def arranger(fields: dict[str, Field], x: Any, y: Any, sample_weight: Any) -> Arrange:
    """A function from a batch to Keras's (x, y, sample_weight), each a name or several."""
    parts = [x, y, sample_weight]
    while parts and parts[-1] is None:
        parts.pop()

    def pick(names: Any, batch: Mapping[str, Any]) -> Any:
        if isinstance(names, Mapping):
            return {key: pick(name, batch) for key, name in names.items()}
        if isinstance(names, list | tuple):
            return tuple(pick(name, batch) for name in names)
        if not isinstance(names, str) or names not in batch:
            raise ValueError(f"Choose among the fields {list(batch)}. Received: {names!r}")
        return batch[names]

    pick(parts, fields)
    return (lambda batch: pick(parts, batch)) if parts else dict


def register_with_torch(loader_class: type) -> None:
    """Make DataLoader iterate over the class. Inheriting would mean importing torch."""
    if torch := sys.modules.get("torch"):
        torch.utils.data.IterableDataset.register(loader_class)


def torch_worker() -> tuple[int, int]:
    """This DataLoader worker's number and the count of workers; (0, 0) outside one."""
    data = sys.modules.get("torch.utils.data")
    worker = data and data.get_worker_info()
    return (worker.id, worker.num_workers) if worker else (0, 0)


def tf_dataset(
    start_pass: Callable[[], Iterator[Mapping[str, Any]]],
    fields: dict[str, Field],
    arrange: Arrange,
    length: int | None,
    already_split: bool,
) -> Any:
    tf = require("tensorflow")
    specs = {name: tf.TensorSpec((None, *f.shape), f.dtype.name) for name, f in fields.items()}
    dataset = tf.data.Dataset.from_generator(
        lambda: map(arrange, start_pass()), output_signature=arrange(specs)
    )
    if length is not None:
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(length))
    options = tf.data.Options()
    # Keras makes iterators that it never reads. Started early, each would use up an epoch.
    options.experimental_warm_start = False
    policies = tf.data.experimental.AutoShardPolicy
    options.experimental_distribute.auto_shard_policy = (
        policies.OFF if already_split else policies.DATA
    )
    return dataset.with_options(options)


class _BatchesByNumber:
    """Any batch of the loader's current epoch, read ahead while they are asked for in order."""

    def __init__(self, loader: Epochs, open_epoch: Callable[[], ReadBatch], ahead: int) -> None:
        self._loader, self._open_epoch, self._ahead = loader, open_epoch, ahead
        self._lock = threading.Lock()
        self._start_epoch()

    def _start_epoch(self) -> None:
        self._read = self._open_epoch()
        self._epoch = self._loader.epoch
        self._served: set[int] = set()
        self._stream: Iterator[Any] = iter(())
        self._next_in_stream = -1

    def get(self, number: int) -> Any:
        if not 0 <= number < len(self._loader):
            raise IndexError(f"There are {len(self._loader)} batches. Received: index={number}")
        with self._lock:
            if self._epoch != self._loader.epoch:
                self._start_epoch()
            self._served.add(number)
            if number == 0:
                self._stream = prefetched(self._read, range(len(self._loader)), self._ahead)
            elif number != self._next_in_stream:
                return self._read(number)
            self._next_in_stream = -1  # a stream that raises is spent
            batch = next(self._stream)
            self._next_in_stream = number + 1
            return batch

    def end_epoch(self) -> None:
        # Keras also signals an end after peeking at a batch, and after each `steps_per_epoch`.
        with self._lock:
            if len(self._served) == len(self._loader) and self._epoch == self._loader.epoch:
                self._loader.set_epoch(self._epoch + 1)


def keras_dataset(loader: Epochs, open_epoch: Callable[[], ReadBatch], ahead: int) -> Any:
    batches = _BatchesByNumber(loader, open_epoch, ahead)

    class ShardDataset(require("keras").utils.PyDataset):  # type: ignore[misc]
        def __len__(self) -> int:
            return len(loader)

        def __getitem__(self, index: int) -> Any:
            return batches.get(index)

        def on_epoch_end(self) -> None:
            batches.end_epoch()

    return ShardDataset()
