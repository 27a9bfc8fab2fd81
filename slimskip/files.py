"""Writing that survives a kill or a full disk, and reading into aligned buffers."""

import contextlib
import os
import secrets
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from slimskip.backends.buffers import Bytes, aligned_bytes

_PIECE = 1 << 20  # bytes that are read at once for a checksum

PathLike = str | os.PathLike[str]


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
    temporary = temporary_beside(path)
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


def temporary_beside(path: Path) -> Path:
    return path.with_name(f".slimskip-{secrets.token_hex(8)}.tmp")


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


def read_into(file: Any, offset: int, target: Bytes) -> Bytes:
    file.seek(offset)
    done = 0
    while done < len(target):
        count = file.readinto(target[done:])
        if not count:
            raise ValueError(f"The file is truncated: it ends at byte {offset + done:,}.")
        done += count
    return target


def crc32(file: IO[bytes], offset: int, size: int) -> int:
    scratch, value = aligned_bytes(min(size, _PIECE)), 0
    for done in range(0, size, _PIECE):
        value = zlib.crc32(read_into(file, offset + done, scratch[: size - done]).data, value)
    return value


def read_bytes(file: IO[bytes], offset: int, size: int) -> Bytes:
    return read_into(file, offset, aligned_bytes(size))
