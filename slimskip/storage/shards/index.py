"""The JSON index of a shard set. A folder holds a whole set if, and only if, it has an index."""

import errno
import json
import math
import os
import re
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from slimskip import files
from slimskip.storage import checks
from slimskip.storage.checks import expect, expect_count
from slimskip.storage.dtypes import DType, dtype_named
from slimskip.storage.formats.safetensors import METADATA, Entry

FORMAT = "slimskip-shards"
VERSION = 1
INDEX_NAME = "index.json"
UNFINISHED_NAME = "unfinished"
MAX_SHARDS = 1_000_000
MAX_INDEX_BYTES = 128 << 20
MAX_SHARD_BYTES = 8 << 30

_PLAIN_NAME = re.compile(r"[^/\\:\x00-\x1f\ud800-\udfff]{1,240}\.safetensors")
_CRC32 = re.compile("[0-9a-fA-F]{8}")


@dataclass(frozen=True)
class Field:
    dtype: DType
    shape: tuple[int, ...]  # of one sample

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size

    def entry(self, samples: int) -> Entry:
        return Entry.holding(self.dtype, (samples, *self.shape))

    def __str__(self) -> str:
        return f"{self.dtype.name} {list(self.shape)}"


class Shard(NamedTuple):
    file: str
    samples: int
    nbytes: int
    crc32: int


@dataclass(frozen=True)
class Index:
    folder: Path
    fields: dict[str, Field]
    shards: list[Shard]

    @property
    def samples(self) -> int:
        return sum(shard.samples for shard in self.shards)

    def check_size(self, shard: Shard, size: int | None = None) -> None:
        """Refuse a shard that is missing or of another size, without reading it."""
        path = f"{self.folder}{os.sep}{shard.file}"  # pathlib would double the time to open a set
        if size is None:
            try:
                status = os.stat(path)  # noqa: PTH116
            except FileNotFoundError:
                message = "A shard that the index lists is missing"
                raise FileNotFoundError(errno.ENOENT, message, path) from None
            if not stat.S_ISREG(status.st_mode):
                raise ValueError(f"{path}: The shard is not a regular file.")
            size = status.st_size
        if size != shard.nbytes:
            raise ValueError(
                f"{path}: The shard {'is truncated' if size < shard.nbytes else 'was altered'}: "
                f"the index lists {shard.nbytes:,} bytes. Received: {size:,} bytes"
            )


def check_field_name(name: object) -> str:
    if not isinstance(name, str) or not name or not name.isprintable() or name == METADATA:
        raise ValueError(
            f"A field's name must be a printable string other than {METADATA!r}. "
            f"Received: {name!r:.80}"
        )
    return name


def write_index(index: Index) -> None:
    fields = {
        name: {"dtype": field.dtype.name, "shape": field.shape}
        for name, field in index.fields.items()
    }
    head = {"format": FORMAT, "version": VERSION, "samples": index.samples, "fields": fields}
    shards = (
        {"file": file, "samples": samples, "bytes": nbytes, "crc32": f"{crc32:08x}"}
        for file, samples, nbytes, crc32 in index.shards
    )
    lines = [f'  "{key}": {json.dumps(value)},' for key, value in head.items()]
    lines += ['  "shards": [', ",\n".join(f"    {json.dumps(shard)}" for shard in shards), "  ]"]
    path = index.folder / INDEX_NAME
    with files.naming(path), files.replacing(path) as file:
        file.write("\n".join(["{", *lines, "}\n"]).encode())


def read_index(folder: Path) -> Index:
    """Read and check the index of `folder`. The shards themselves are not touched."""
    if folder.name == INDEX_NAME and folder.is_file():
        folder = folder.parent
    path = folder / INDEX_NAME
    if not path.exists():
        reason = "This is not a shard set: there is no index"
        if (folder / UNFINISHED_NAME).exists():
            reason = "The shard set is unfinished; repeat the call that wrote it. It has no index"
        raise FileNotFoundError(errno.ENOENT, reason, str(path))
    with files.naming(path), files.open_regular(path) as file:
        if (size := files.size_of(file)) > MAX_INDEX_BYTES:
            raise ValueError(
                f"An index may have at most {MAX_INDEX_BYTES:,} bytes. Received: {size:,} bytes"
            )
        described = checks.parse_json(file.read(), "The index")
        if described.get("format") != FORMAT:
            raise ValueError(
                f'The index must say "format": "{FORMAT}". '
                f"Received: {described.get('format')!r:.80}"
            )
        checks.check_version(described.get("version"), VERSION)
        fields = _read_fields(described.get("fields"))
        shards = _read_shards(described.get("shards"), sum(f.nbytes for f in fields.values()))
        index = Index(folder.absolute(), fields, shards)
        if expect_count(described.get("samples"), '"samples"') != index.samples:
            raise ValueError(
                f"The index was altered: it states {described['samples']:,} samples, but its "
                f"shards add up to {index.samples:,}."
            )
        return index


def _read_fields(described: object) -> dict[str, Field]:
    fields = {}
    for name, record in expect(described, dict, '"fields"').items():
        record = expect(record, dict, "A field")
        shape = checks.expect_shape(record.get("shape"), "A field's shape")
        fields[check_field_name(name)] = Field(dtype_named(record.get("dtype")), shape)
    check_fields(fields)
    return fields


def check_fields(fields: dict[str, Field]) -> None:
    if not any(field.nbytes for field in fields.values()):
        raise ValueError(f"At least one field must hold data. Received: {list(fields)!r:.200}")
    if any(len(field.shape) > checks.MAX_AXES - 2 for field in fields.values()):
        raise ValueError(f"A sample may have at most {checks.MAX_AXES - 2} axes.")


def _read_shards(described: object, sample_bytes: int) -> list[Shard]:
    records = expect(described, list, '"shards"')
    if not 1 <= len(records) <= MAX_SHARDS:
        raise ValueError(f"A set has 1 to {MAX_SHARDS:,} shards. Received: {len(records):,}")
    shards: dict[str, Shard] = {}
    for record in records:
        name, crc32 = expect(record, dict, "A shard").get("file"), record.get("crc32")
        if not isinstance(name, str) or not _PLAIN_NAME.fullmatch(name):
            raise ValueError(
                "A shard must be a .safetensors file in the index's own folder, named without a "
                f"path; the index may not point outside. Received: {name!r:.200}"
            )
        if name in shards:
            raise ValueError(f"The index lists a shard twice. Received: {name!r}")
        if not isinstance(crc32, str) or not _CRC32.fullmatch(crc32):
            raise ValueError(f'A "crc32" must be 8 hexadecimal digits. Received: {crc32!r:.80}')
        samples = expect_count(record.get("samples"), 'A shard\'s "samples"', low=1)
        nbytes = expect_count(record.get("bytes"), 'A shard\'s "bytes"')
        if samples * sample_bytes > min(nbytes, MAX_SHARD_BYTES):
            raise ValueError(
                f"The index was altered: {samples:,} samples of {sample_bytes:,} bytes cannot fit "
                f"in {name!r}."
            )
        shards[name] = Shard(name, samples, nbytes, int(crc32, 16))
    return list(shards.values())
