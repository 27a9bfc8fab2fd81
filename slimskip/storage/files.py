"""Writing that survives a kill or a full disk, and reading that trusts nothing in a file."""

import contextlib
import json
import math
import os
import reprlib
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
PathLike = str | os.PathLike[str]
Expected = TypeVar("Expected")

MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
MAX_AXES = 32
ALIGNMENT = 64


@contextlib.contextmanager
def naming(path: object) -> Iterator[None]:
    """Put the file's name on the errors raised inside."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    except OSError as error:
        if error.filename is None and error.errno is not None:
            error.filename = str(path)
        raise


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path`, in one step, once it is complete and on disk."""
    path = path.resolve()  # write through a link, as `open` would
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder must exist; create it first. Received: {path}")
    if path.exists() and not path.is_file():
        raise ValueError("Only a regular file can be replaced; choose another path.")
    temporary = path.with_name(f".slimskip-{secrets.token_hex(8)}.tmp")
    nameless = _open_nameless(path.parent)
    try:
        with nameless or temporary.open("xb") as file:
            yield file
            sync(file)
            if nameless:
                # Any `src_dir_fd` makes Python call linkat, which alone follows the link in /proc.
                os.link(f"/proc/self/fd/{file.fileno()}", temporary, src_dir_fd=file.fileno())
        with contextlib.suppress(OSError):
            temporary.chmod(stat.S_IMODE(path.stat().st_mode))
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    sync_folder(path.parent)


def _open_nameless(folder: Path) -> IO[bytes] | None:
    """On Linux, a file without a name, of which a kill leaves nothing behind."""
    if hasattr(os, "O_TMPFILE") and Path("/proc/self/fd").is_dir():
        with contextlib.suppress(OSError):
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


def sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def open_regular(path: Path) -> IO[bytes]:
    """Open for unbuffered reading. A pipe or a device could block for ever, so it is refused."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise ValueError("This is not a regular file.")
    return path.open("rb", buffering=0)


def size_of(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size


def aligned_bytes(size: int) -> Bytes:
    spare = np.empty(size + ALIGNMENT, np.uint8)
    start = -spare.ctypes.data % ALIGNMENT
    return spare[start : start + size]


def read_into(file: Any, offset: int, target: Bytes) -> Bytes:
    file.seek(offset)
    done = 0
    while done < len(target):
        count = file.readinto(target[done:])
        if not count:
            raise ValueError(f"The file is truncated: it ends at byte {offset + done:,}.")
        done += count
    return target


def read_bytes(file: IO[bytes], offset: int, size: int) -> Bytes:
    return read_into(file, offset, aligned_bytes(size))


def check_header_size(size: int) -> None:
    if size > MAX_HEADER_BYTES:
        raise ValueError(
            f"A header may have at most {MAX_HEADER_BYTES:,} bytes; large data belongs in "
            f"tensors. Received: {size:,} bytes"
        )


def parse_json(text: bytes | str, what: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError(f"{what} is nested too deeply.") from None
    except ValueError as error:
        raise ValueError(f"{what} is not valid JSON ({error}).") from None
    return expect(parsed, dict, what)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("an object has the same key twice")
    return members


def expect(value: object, kind: type[Expected], what: str) -> Expected:
    if not isinstance(value, kind):
        raise ValueError(f"{what} must be a {kind.__name__}. Received: {reprlib.repr(value)}")
    return value


def expect_count(value: object, what: str, low: int = 0) -> int:
    if type(value) is not int or not low <= value < 2**62:
        raise ValueError(
            f"{what} must be an integer from {low} to 2**62. Received: {reprlib.repr(value)}"
        )
    return value


def expect_shape(value: object, what: str) -> tuple[int, ...]:
    shape = expect_counts(value, what)
    if math.prod(max(size, 1) for size in shape) >= 2**58:
        raise ValueError(f"{what} must have fewer than 2**58 elements. Received: {shape}")
    return shape


def expect_counts(value: object, what: str) -> tuple[int, ...]:
    if not isinstance(value, list | tuple) or len(value) > MAX_AXES:
        raise ValueError(
            f"{what} must be a list of at most {MAX_AXES} integers. Received: {reprlib.repr(value)}"
        )
    return tuple(expect_count(count, f"Each number in {what.lower()}") for count in value)


def check_version(found: object, known: int) -> None:
    if expect_count(found, "The format version", low=1) > known:
        raise ValueError(
            f"This release reads format versions up to {known}; upgrade slimskip. "
            f"Received: version {found}"
        )
