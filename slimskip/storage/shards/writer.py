"""`write_shards`: from a stream of samples to a folder of equal safetensors files.

Shards are written first and the index last, in one step, so a set with an index is whole.
"""

import itertools
import zlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from slimskip import files
from slimskip.backends.buffers import Bytes
from slimskip.files import PathLike
from slimskip.layers.checks import check_count, check_flag
from slimskip.storage.formats.safetensors import encode_header, widest_first
from slimskip.storage.shards import index as indexes
from slimskip.storage.shards.chunks import INFERRED, Chunk, Chunks, common_length, listed, widened
from slimskip.storage.shards.folder import claim, remove_other_shards, shard_path
from slimskip.storage.shards.index import Field, Index, Shard
from slimskip.storage.tensors import view_of
from slimskip.storage.views import copy_into


def write_shards(
    data: Any,
    folder: PathLike,
    samples_per_shard: int,
    *,
    overwrite: bool = False,
    progress: bool | None = None,
    total: int | None = None,
    names: Sequence[str] | None = None,
    batched: bool | None = None,
) -> None:
    """Write `data` to `folder` as shards of `samples_per_shard` samples, for `ShardLoader`.

    Memory use is one shard. After an interruption, call it again: shards on disk that equal the
    data are kept, and only the others are written.

    Args:
        data: a dict or a tuple of arrays, tensors or memory maps whose first axis counts samples.
            Or an iterable of such batches, such as a `DataLoader`. Or a dataset of samples.
        overwrite: replace a set that is already in `folder`. It stays whole until the new one is.
        progress: show a progress bar. By default, only in a terminal or a notebook.
        total: the number of samples that an iterable will give. It completes the progress bar,
            and any other number is an error.
        names: the fields' names, in their order. Those of a tuple are otherwise "0", "1" and so on.
        batched: whether an iterable gives batches or single samples, where that is not evident.
    """
    from tqdm.auto import tqdm  # here, since in a notebook the import alone can warn

    folder = Path(folder)
    samples_per_shard = check_count("samples_per_shard", samples_per_shard)
    total = None if total is None else check_count("total", total)
    batched = None if batched is None else check_flag("batched", batched)
    chunks = Chunks(data, folder, names, batched)
    total = total or chunks.total
    hidden = None if progress is None else not progress
    with (
        claim(folder, overwrite) as (generation, left),
        tqdm(total=total, unit=" samples", desc="Sharding", disable=hidden) as bar,
    ):
        shards: list[Shard] = []
        fields: dict[str, Field] = {}

        def write(number: int, buffer: _ShardBuffer) -> Shard:
            with files.naming(path := shard_path(folder, generation, number)):
                _check_shard_count(number + 1)
                return _write_shard(path, left.get(number, []), buffer.parts(), buffer.count)

        for buffer in _fill_shards(chunks, folder, samples_per_shard, total):
            if shards and buffer.fields != fields:  # a late number has needed another dtype
                generation += 1
                for number, shard in enumerate(shards):
                    shards[number] = write(number, _reread(folder, shard, fields, buffer.fields))
            fields = buffer.fields
            shards.append(write(len(shards), buffer))
            bar.update(buffer.count)
        files.sync_folder(folder)
        indexes.write_index(Index(folder, fields, shards))
        remove_other_shards(folder, {shard.file for shard in shards})


class _ShardBuffer:
    def __init__(self, fields: dict[str, Field], capacity: int) -> None:
        indexes.check_fields(fields)
        nbytes = capacity * sum(field.nbytes for field in fields.values())
        if nbytes > indexes.MAX_SHARD_BYTES:
            raise ValueError(
                f"A shard may hold at most {indexes.MAX_SHARD_BYTES:,} bytes; lower "
                f"`samples_per_shard`. Received: {capacity:,} samples, {nbytes:,} bytes"
            )
        self.fields, self.capacity, self.count = fields, capacity, 0
        self.arrays = {
            name: np.empty((capacity, *field.shape), field.dtype.raw)
            for name, field in fields.items()
        }

    def parts(self) -> list[Bytes]:
        entries = widest_first({name: f.entry(self.count) for name, f in self.fields.items()})
        header = np.frombuffer(bytearray(encode_header(entries, {})), np.uint8)
        return [header, *(self.arrays[n][: self.count].reshape(-1).view(np.uint8) for n in entries)]

    def widen(self, fields: dict[str, Field]) -> None:
        for name, field in self.fields.items():
            if field != fields[name]:
                filled = self.arrays[name][: self.count]
                with files.naming(f"Field {name!r}"):
                    filled[...] = widened(filled, field.dtype, fields[name].dtype)
        self.fields = fields

    def agree_with(self, views: Chunk, typed: Collection[str]) -> Chunk:
        """`views`, with each field of Python's numbers in a dtype that suits it and this buffer."""
        agreed = dict(views)
        for name, view in views.items():
            own = self.fields.get(name)
            if not own or own.dtype == view.dtype or name in typed:
                continue
            if own.dtype in INFERRED and view.dtype in INFERRED:
                if INFERRED.index(view.dtype) > INFERRED.index(own.dtype):
                    self.widen(self.fields | {name: Field(view.dtype, own.shape)})
                else:
                    with files.naming(f"Field {name!r}"):
                        bits = widened(view.raw_array(), view.dtype, own.dtype)
                    agreed[name] = view_of(bits.view(own.dtype.name)) or view
        return agreed


def _reread(
    folder: Path, shard: Shard, fields: dict[str, Field], wider: dict[str, Field]
) -> _ShardBuffer:
    buffer = _ShardBuffer(fields, shard.samples)
    buffer.count = shard.samples
    with files.naming(folder), (folder / shard.file).open("rb") as file:
        if sum(file.readinto(part.data) for part in buffer.parts()) != shard.nbytes:
            raise ValueError(f"Another program has cut {shard.file} short. Repeat the call.")
        buffer.widen(wider)
    return buffer


def _fill_shards(
    chunks: Chunks, folder: Path, samples_per_shard: int, total: int | None
) -> Iterator[_ShardBuffer]:
    """Yield one buffer again and again, each time holding the next shard."""
    buffer, seen, remaining = None, 0, iter(chunks)
    for number in itertools.count():
        if (views := next(remaining, None)) is None:
            break
        with files.naming(folder):
            if not (length := common_length(views)):
                continue
            if buffer is not None:
                views = buffer.agree_with(views, chunks.typed)
            fields = {name: Field(view.dtype, view.shape[1:]) for name, view in views.items()}
            if buffer is None:
                _check_shard_count(-(-(total or 1) // samples_per_shard))
                buffer = _ShardBuffer(fields, min(samples_per_shard, total or samples_per_shard))
            if fields != buffer.fields:
                raise ValueError(
                    f"Every chunk must have the fields of the first: {listed(buffer.fields)}. "
                    f"Received: {listed(fields)} in chunk {number}"
                )
        seen += length
        if total and seen > total:
            break
        file_maps = {name: view.file_map() for name, view in views.items()}
        start = 0
        while start < length:
            count = min(length - start, buffer.capacity - buffer.count)
            for name in views:
                target = buffer.arrays[name][buffer.count : buffer.count + count]
                copy_into(target, views[name].narrow(0, start, count), file_maps[name])
            start, buffer.count = start + count, buffer.count + count
            if buffer.count == buffer.capacity:
                yield buffer
                buffer.count = 0
        del views  # or two chunks would be in memory while the next is made
    if buffer is None:
        raise ValueError(f"{folder}: The data must have at least one sample. Received: none")
    if total and seen != total:
        found = f"at least {seen:,}" if seen > total else f"{seen:,}"
        raise ValueError(f"{folder}: `total` promised {total:,} samples. Received: {found}")
    if buffer.count:
        yield buffer


def _check_shard_count(count: int) -> None:
    if count > indexes.MAX_SHARDS:
        raise ValueError(
            f"A set may have at most {indexes.MAX_SHARDS:,} shards; raise `samples_per_shard`."
        )


def _write_shard(path: Path, earlier: Sequence[Path], parts: list[Bytes], samples: int) -> Shard:
    """`earlier` are the files of this shard's number that an interrupted run has left."""
    size = sum(map(len, parts))
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part.data, checksum)
    if (kept := next((x for x in earlier if _already_holds(x, parts, size)), None)) is None:
        with path.open("xb") as file:
            for part in parts:
                file.write(part.data)
            files.sync(file)
    return Shard((kept or path).name, samples, size, checksum)


def _already_holds(path: Path, parts: list[Bytes], size: int) -> bool:
    """Comparing every byte is what makes it safe to resume with data that may have changed."""
    if not path.is_file() or path.stat().st_size != size:
        return False
    with path.open("r+b") as file:
        for part in parts:
            for start in range(0, len(part), 1 << 20):
                piece = part[start : start + (1 << 20)]
                if file.read(len(piece)) != piece.tobytes():
                    return False
        files.sync(file)  # the interruption may have come before this
    return True
