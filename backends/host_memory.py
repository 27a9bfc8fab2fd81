"""How much more of the host's memory this process may take.

That is the least of the system's available memory, what each cgroup above the process has left,
and what the process's own limits leave.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from slimskip.backends import allocator

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
# For each version of cgroups: its limits, its usage, and the cached files that it drops first.
_VERSION_1 = ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_inactive_file"
_VERSION_2 = ("memory.max", "memory.high"), "memory.current", "inactive_file"
# Each limit of a process, with the size that it applies to.
_PROCESS_LIMITS = {"Max data size": "VmData", "Max address space": "VmSize"}
_WORTH_A_TRIM = 1 / 8  # of the free memory


def free_bytes() -> int:
    """What the allocator holds unused counts as free."""
    if not (PROC / "meminfo").exists():
        return _free_without_proc()
    free = _unused_pages()
    if allocator.hole_bytes() > _WORTH_A_TRIM * free:
        allocator.trim()
        free = _unused_pages()
    if (addresses := free_addresses()) is not None and addresses < free:
        # These limits count holes even after a trim, so new tensors must not leave any.
        allocator.map_most_blocks()
        free = min(free, addresses + allocator.hole_bytes())
    return max(0, free)


def free_addresses() -> int | None:
    """What the process's own limits leave, if it has any. They also count untouched memory."""
    return min(_left_by_process_limits(), default=None) if (PROC / "self/limits").exists() else None


def _unused_pages() -> int:
    text = (PROC / "meminfo").read_text()
    available = _number_after("MemAvailable", text) or _number_after("MemFree", text) or 0
    return min([1024 * available, *_left_by_cgroups()])


def _left_by_cgroups() -> Iterator[int]:
    for folder, (limits, usage, cached) in _cgroups():
        with contextlib.suppress(OSError):  # a container sees only some of the folders
            texts = [(folder / name).read_text().strip() for name in limits]
            if numbers := [int(text) for text in texts if text.isdigit()]:
                droppable = _number_after(cached, (folder / "memory.stat").read_text()) or 0
                yield min(numbers) - int((folder / usage).read_text()) + droppable


def _cgroups() -> Iterator[tuple[Path, tuple[tuple[str, ...], str, str]]]:
    """The process's own and all above it, each with the names of its files."""
    listing = PROC / "self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own, files = Path(path.lstrip("/")), _VERSION_1 if controllers else _VERSION_2
            yield from ((CGROUPS / controllers / each, files) for each in (own, *own.parents))


def _left_by_process_limits() -> Iterator[int]:
    limits = (PROC / "self/limits").read_text()
    for name, size in _PROCESS_LIMITS.items():
        if (limit := _number_after(name, limits)) is not None:
            yield limit - 1024 * (_number_after(size, (PROC / "self/status").read_text()) or 0)


def _number_after(name: str, text: str) -> int | None:
    found = re.search(rf"^{name}:?[ \t]+(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else None


def _free_without_proc() -> int:
    try:
        import psutil
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            'On this system, max_bytes="auto" needs `psutil` to see the free memory. '
            "Install it, or give a number of bytes.",
            name="psutil",
        ) from error
    return int(psutil.virtual_memory().available)
