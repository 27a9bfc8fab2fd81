"""The folder of a shard set while it is written: its lock, and the names of its shards.

Each run takes new file names, a new "generation". So whatever the folder held stays whole, and can
even be the source of the data, until the index is swapped.
"""

import contextlib
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from slimskip.storage.shards.index import INDEX_NAME, UNFINISHED_NAME

_SHARD_NAME = re.compile(r"shard-([0-9]+)-([0-9]{6})\.safetensors")


def shard_path(folder: Path, generation: int, number: int) -> Path:
    return folder / f"shard-{generation}-{number:06d}.safetensors"


def remove_other_shards(folder: Path, kept: Collection[str]) -> None:
    for name in _shard_files(folder).keys() - kept:
        (folder / name).unlink(missing_ok=True)


def _shard_files(folder: Path) -> dict[str, tuple[int, int]]:
    """The generation and the number of each file in `folder` that is named as a shard."""
    matches = (_SHARD_NAME.fullmatch(path.name) for path in folder.iterdir())
    return {match[0]: (int(match[1]), int(match[2])) for match in matches if match}


@contextlib.contextmanager
def claim(folder: Path, overwrite: bool) -> Iterator[tuple[int, dict[int, list[Path]]]]:
    """Mark `folder` as unfinished, and lock out other writers.

    Yields the generation to write and, after an interruption, the files of each shard number.
    """
    folder.mkdir(parents=True, exist_ok=True)
    marker = folder / UNFINISHED_NAME
    if (resumes := marker.exists()) and (not marker.is_file() or marker.stat().st_size):
        raise FileExistsError(f"{marker}: This name is needed; choose another folder.")
    generation = _choose_generation(folder, overwrite, resumes)  # refuse before anything is created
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
            generation = _choose_generation(folder, overwrite, resumes)  # a writer may have ended
            left = defaultdict(list)
            for name, (_, number) in sorted(_shard_files(folder).items()) if resumes else ():
                left[number].append(folder / name)
            yield generation, left
        except BaseException:
            if not resumes and generation not in dict(_shard_files(folder).values()):
                _remove(marker)
            raise
    _remove(marker)


def _remove(marker: Path) -> None:
    with contextlib.suppress(OSError):
        marker.unlink()


def _choose_generation(folder: Path, overwrite: bool, resumes: bool) -> int:
    generations = [generation for generation, _ in _shard_files(folder).values()]
    if not overwrite and ((folder / INDEX_NAME).exists() or (generations and not resumes)):
        raise FileExistsError(
            f"{folder}: It already holds {'a shard set' if generations else INDEX_NAME}, which "
            "overwrite=True (--overwrite) would replace with shards of the new data alone. To keep "
            "it, choose another folder."
        )
    return max(generations, default=-1) + 1
