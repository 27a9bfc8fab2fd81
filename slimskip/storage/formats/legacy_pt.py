"""The format that torch wrote before 1.6, in which many published weights still come.

It is five pickles in a row: a magic number, a version, facts about the machine, the object, and
the keys of its storages. Each storage follows in that order, as a count of elements and their
bytes. Both are little-endian on any machine. There are no checksums.
"""

import functools
import mmap
import pickle
import pickletools
from collections.abc import Callable, Mapping
from typing import IO, Any

from slimskip import files
from slimskip.backends.buffers import Bytes
from slimskip.storage import checks
from slimskip.storage.formats.layout import Block
from slimskip.storage.formats.pickles import writing
from slimskip.storage.formats.pickles.nodes import StorageId
from slimskip.storage.formats.pickles.reading import STORAGE_DTYPES, Pickle
from slimskip.storage.formats.safetensors import write_block

_MAGIC_NUMBER, _VERSION = 0x1950A86A20F9469CFC6C, 1001
MAGIC = _MAGIC_NUMBER.to_bytes(10, "little")
MAGIC_END = 23  # at the latest; where it starts depends on the pickle's protocol

_MACHINE = {
    "protocol_version": _VERSION,
    "little_endian": True,
    "type_sizes": {"short": 2, "int": 4, "long": 4},
}
_COUNT_BYTES = 8
# Quantised tensors are not read, but the storages after theirs must be found.
_ELEMENT_BYTES = {kind: dtype.size for kind, dtype in STORAGE_DTYPES.items()} | {
    "torch.QInt32Storage": 4,
    **{f"torch.Q{name}Storage": 1 for name in ("Int8", "UInt8", "UInt4x2", "UInt2x4")},
}


def read(file: IO[bytes], fetch: Callable[[int, int], Bytes]) -> Pickle:
    """Its tensors are views of the buffers that `fetch(offset, size)` returns."""
    pickles = _leading_pickles(file)
    _, version, _, data, keys = pickles
    checks.check_version(Pickle(version, None).tree, _VERSION)
    # Only the object tells the size of a storage's elements, so it is read once without them.
    mentions = reversed(Pickle(data, None, is_legacy=True).storages)
    first_mentions = {storage.id.key: storage.id for storage in mentions}
    order = checks.expect(Pickle(keys, None).tree, list, "The list of storages")
    if not all(type(key) is str for key in order) or sorted(order) != sorted(first_mentions):
        raise ValueError("The file is damaged: it lists other storages than its tensors use.")
    places = _locate(file, sum(map(len, pickles)), [first_mentions[key] for key in order])
    return Pickle(data, functools.cache(lambda key: fetch(*places[key])), is_legacy=True)


def _leading_pickles(file: IO[bytes]) -> list[bytes]:
    """They are read from a map of limited size, so that a damaged length cannot ask for more."""
    size = min(files.size_of(file), checks.MAX_HEADER_BYTES + 1)
    head: Any
    with mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) as head:
        pickles = []
        try:
            for _ in range(5):
                start = head.tell()
                for _ in pickletools.genops(head):
                    pass
                pickles.append(head[start : head.tell()])
        except ValueError as error:
            raise ValueError(f"The file is truncated or damaged ({error!s:.200}).") from None
        finally:
            checks.check_header_size(head.tell())
    return pickles


def _locate(file: IO[bytes], start: int, storages: list[StorageId]) -> dict[str, tuple[int, int]]:
    """The offset and the size of each storage, by its key."""
    places, file_size = {}, files.size_of(file)
    for storage in storages:
        if storage.kind not in _ELEMENT_BYTES:
            raise ValueError(f"A storage must be of a known type. Received: {storage.kind!r:.200}")
        count = int.from_bytes(files.read_bytes(file, start, _COUNT_BYTES).tobytes(), "little")
        if count != storage.count:
            raise ValueError(f"The file is damaged at the storage {storage.key!r:.80}.")
        size = count * _ELEMENT_BYTES[storage.kind]
        places[storage.key] = start + _COUNT_BYTES, size
        start += _COUNT_BYTES + size
        if start > file_size:
            raise ValueError(f"The file is truncated: it ends at byte {file_size:,}.")
    if start < file_size:
        raise ValueError(
            "The file is damaged, or several objects were saved to it in a row. "
            f"Received: {file_size - start:,} bytes after its last storage"
        )
    return places


def write(
    file: IO[bytes], pickled: bytes, records: Mapping[str, list[Block]], counts: Mapping[str, int]
) -> None:
    """`counts` has the number of elements in each record."""
    head = b"".join(pickle.dumps(part, protocol=2) for part in (_MAGIC_NUMBER, _VERSION, _MACHINE))
    head += pickled + writing.dumps(list(records), {})
    checks.check_header_size(len(head))
    file.write(head)
    for key, blocks in records.items():
        file.write(counts[key].to_bytes(_COUNT_BYTES, "little"))
        for block in blocks:
            write_block(file, block)
