"""The records of a zip archive, which are found so that they can be mapped or read in place."""

import struct
import zipfile
from typing import IO

from slimskip import files
from slimskip.backends import buffers

MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # magic, ..., lengths of the name and of the extra field
_ZIP64_EXTRA_BYTES = 20


def records_of(file: IO[bytes]) -> list[zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise ValueError(f"The file is truncated or damaged ({error}).") from None


def locate(file: IO[bytes], info: zipfile.ZipInfo, *, verify: bool) -> tuple[int, int]:
    """The offset and the size of a record that is not compressed."""
    size, name = files.size_of(file), f"{info.filename!r:.80}"
    if not 0 <= info.header_offset < size:
        raise ValueError(f"The file is damaged at the record {name}.")
    local_header = files.read_bytes(file, info.header_offset, _LOCAL_HEADER.size)
    magic, *lengths = _LOCAL_HEADER.unpack(local_header.data)
    start = info.header_offset + _LOCAL_HEADER.size + sum(lengths)
    if magic != MAGIC or start + info.file_size > size:
        raise ValueError(f"The file is damaged at the record {name}.")
    # torch.save can be told to skip checksums, and then writes zero.
    if verify and info.CRC and files.crc32(file, start, info.file_size) != info.CRC:
        raise ValueError(f"The file was altered: the record {name} fails its checksum.")
    return start, info.file_size


def open_aligned(archive: zipfile.ZipFile, position: int, name: str, size: int) -> IO[bytes]:
    """A new record whose data is aligned, as torch.load(mmap=True) needs."""
    info = zipfile.ZipInfo(name)
    large = size >= 1 << 30
    header_end = position + _LOCAL_HEADER.size + len(name.encode()) + 4 + large * _ZIP64_EXTRA_BYTES
    padding = -header_end % buffers.ALIGNMENT
    info.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
    return archive.open(info, "w", force_zip64=large)
