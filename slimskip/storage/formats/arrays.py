"""NumPy's own files, mapped instead of loaded."""

import contextlib
import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from typing import IO

import numpy as np

from slimskip import files
from slimskip.storage.dtypes import DTYPES
from slimskip.storage.formats import archives
from slimskip.storage.tensors import view_of
from slimskip.storage.trees import Foreign

MAGIC = b"\x93NUMPY"


def read_npy(file: IO[bytes]) -> object:
    found = _map(file, 0, files.size_of(file))
    if isinstance(found, Foreign):
        raise ValueError(f"The file must hold numbers. Received: {found.name}")
    return found


def read_npz(file: IO[bytes], *, verify: bool) -> dict[str, object]:
    """A compressed array is unpacked into a temporary file, which lasts as long as its view."""
    found = {}
    for info in archives.records_of(file):
        with files.naming(f"{info.filename!r:.80}"):
            if info.compress_type == zipfile.ZIP_STORED:
                array = _map(file, *archives.locate(file, info, verify=verify))
            else:
                array = _unpack(file, info)
        found[info.filename.removesuffix(".npy")] = array
    return found


def _unpack(file: IO[bytes], info: zipfile.ZipInfo) -> object:
    if info.file_size > shutil.disk_usage(folder := tempfile.gettempdir()).free:
        raise ValueError(
            f"There is no room to unpack it in {folder}; set TMPDIR to another folder. "
            f"Received: {info.file_size:,} bytes"
        )
    with tempfile.TemporaryFile() as unpacked:
        with _reading(), zipfile.ZipFile(file) as archive, archive.open(info) as packed:
            shutil.copyfileobj(packed, unpacked)
        unpacked.flush()
        return _map(unpacked, 0, files.size_of(unpacked))


def _map(file: IO[bytes], start: int, size: int) -> object:
    formats = np.lib.format
    file.seek(start)
    with _reading():
        is_first = formats.read_magic(file) == (1, 0)
        read_header = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
        if dtype.name not in DTYPES:
            return Foreign(f"an array of {dtype}")
        if (offset := file.tell()) + math.prod(shape) * dtype.itemsize > start + size:
            raise ValueError("the array's data is cut short")
        if 0 in shape:
            return view_of(np.empty(shape, dtype))
        return view_of(np.memmap(file, dtype, "r", offset, shape, "F" if is_fortran else "C"))


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:  # NumPy's header parser and zipfile raise errors of many kinds
        raise ValueError(f"The file is truncated or damaged ({error}).") from None
