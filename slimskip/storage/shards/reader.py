"""Reading chosen samples of a shard straight into their rows of a batch."""

import os
import zlib
from collections.abc import Mapping
from typing import IO

import numpy as np
from numpy.typing import NDArray

from slimskip import files
from slimskip.backends.buffers import Bytes
from slimskip.storage.formats.safetensors import Header, read_header
from slimskip.storage.shards.index import Index, Shard

Rows = NDArray[np.int64]

_BYTES_PER_CALL = 16 << 10  # reading this much costs about the same as one more system call


def check_shard(index: Index, shard: Shard) -> None:
    """Read all of a shard, and refuse it unless it is what the index says."""
    index.check_size(shard)
    path = index.folder / shard.file
    with files.naming(path), files.open_regular(path) as file:
        _checked_header(file, index, shard)
        _check_crc32(shard, files.crc32(file, 0, shard.nbytes))


def read_samples(
    index: Index,
    shard: Shard,
    samples: Rows,
    batch: Mapping[str, Bytes],
    rows: Rows,
    verified: int | None,
) -> int:
    """Copy `samples` (ascending) of the shard to `rows` of each [rows, bytes] array in `batch`.

    Returns a stamp of the file as it was. The checksum is verified unless `verified` is None or
    is that same stamp.
    """
    index.check_size(shard)
    path = index.folder / shard.file
    with files.naming(path), path.open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        stamp = hash((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)) | 1
        header = _checked_header(file, index, shard)
        checksum = None
        if verified not in (None, stamp):
            if len(samples) == shard.samples and len(batch) == len(index.fields):
                checksum = zlib.crc32(header.raw.data)  # all of the file is read anyway
            else:
                _check_crc32(shard, files.crc32(file, 0, shard.nbytes))
        for name, offset in header.offsets.items():
            if name in batch and batch[name].size:
                checksum = _read_field(file, offset, samples, batch[name], rows, checksum)
        if checksum is not None:
            _check_crc32(shard, checksum)
    return stamp


def _read_field(
    file: IO[bytes], offset: int, samples: Rows, target: Bytes, rows: Rows, checksum: int | None
) -> int | None:
    """Returns `checksum`, continued over the bytes that were read."""
    width = target.shape[1]
    first, covered = int(samples[0]), int(samples[-1] - samples[0]) + 1
    if covered * width <= len(samples) * _BYTES_PER_CALL:
        scratch = files.read_bytes(file, offset + first * width, covered * width)
        found = scratch.reshape(covered, width)
        target[rows] = found if covered == len(samples) else found[samples - first]
        return None if checksum is None else zlib.crc32(scratch.data, checksum)
    for sample, row in zip(samples.tolist(), rows.tolist(), strict=True):
        files.read_into(file, offset + sample * width, target[row])
        if checksum is not None:
            checksum = zlib.crc32(target[row].data, checksum)
    return checksum


def _checked_header(file: IO[bytes], index: Index, shard: Shard) -> Header:
    try:
        header = read_header(file)
    except ValueError as error:
        raise ValueError(f"The shard was altered. {error}") from None
    if header.entries != {name: field.entry(shard.samples) for name, field in index.fields.items()}:
        found = {name: (e.dtype.name, list(e.shape)) for name, e in header.entries.items()}
        listed = {name: str(field) for name, field in index.fields.items()}
        raise ValueError(
            f"The shard or the index was altered: the index lists {shard.samples:,} samples of "
            f"{listed}. Received: {found!r:.500}"
        )
    return header


def _check_crc32(shard: Shard, found: int) -> None:
    if found != shard.crc32:
        raise ValueError(
            f"The shard was altered: the index lists the checksum {shard.crc32:08x}. "
            f"Received: {found:08x}"
        )
