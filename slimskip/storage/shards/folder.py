"""The folder of a shard set while it is written: its lock, and the names of its shards.

A set that replaces another takes new file names, a new "generation", so the old set stays whole
until the index is swapped.
"""

import contextlib
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from slimskip.storage.shards.index import INDEX_NAME, UNFINISHED_NAME, read_index

_SHARD_NAME = re.compile(r"shard-([0-9]+)-[0-9]{6}\.safetensors")


def shard_path(folder: Path, generation: int, number: int) -> Path:
    return folder / f"shard-{generation}-{number:06d}.safetensors"


def remove_other_shards(folder: Path, kept: Collection[str]) -> None:
    for name in _shard_files(folder).keys() - kept:
        (folder / name).unlink(missing_ok=True)


def _shard_files(folder: Path) -> dict[str, int]:
    """The generation of each file in `folder` that is named as a shard."""
    matches = (_SHARD_NAME.fullmatch(path.name) for path in folder.iterdir())
    return {match[0]: int(match[1]) for match in matches if match}


@contextlib.contextmanager
def claim(folder: Path, overwrite: bool) -> Iterator[int]:
    """Mark `folder` as unfinished, lock out other writers, and yield the generation to write."""
    folder.mkdir(parents=True, exist_ok=True)
    marker = folder / UNFINISHED_NAME
    if marker.exists() and (not marker.is_file() or marker.stat().st_size):
        raise FileExistsError(f"{marker}: This name is needed; choose another folder.")
    generation = _choose_generation(folder, overwrite)  # refuse before anything is created
    with marker.open("ab") as lock:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FileExistsError(f"{folder}: Another process is writing this set.") from None
            except OSError:
                pass  # this file system has no locks
        try:
            generation = _choose_generation(folder, overwrite)  # another writer may just have ended
            yield generation
        except BaseException:
            if generation not in _shard_files(folder).values():
                _remove(marker)
            raise
    _remove(marker)


def _remove(marker: Path) -> None:
    with contextlib.suppress(OSError):
        marker.unlink()


def _choose_generation(folder: Path, overwrite: bool) -> int:
    on_disk = _shard_files(folder)
    has_index = (folder / INDEX_NAME).exists()
    lost_its_index = bool(on_disk) and not (folder / UNFINISHED_NAME).exists()
    if not has_index and (overwrite or not lost_its_index):
        return max(on_disk.values(), default=0)
    if not overwrite:
        raise FileExistsError(
            f"{folder}: It already holds {'a shard set' if on_disk else INDEX_NAME}. Choose "
            "another folder, or pass overwrite=True (--overwrite) to replace it."
        )
    try:
        names = (_SHARD_NAME.fullmatch(shard.file) for shard in read_index(folder).shards)
        in_use = [int(match[1]) for match in names if match]
    except (ValueError, FileNotFoundError):
        in_use = list(on_disk.values())
    return max(in_use, default=-1) + 1
