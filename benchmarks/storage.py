"""File sizes, memory and speed of `save`, `write_shards` and `ShardLoader` (Linux).

The memory table needs 12 GB of free space in the temporary folder.
"""

import contextlib
import io
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import harness
from benchmarks.tables import Table
from slimskip import ShardLoader, cli, save, write_shards

SAMPLE = (2, 8, 1320, 14)
SAMPLE_BYTES = 4 * int(np.prod(SAMPLE))
MIB = 2**20


def samples(count: int) -> np.ndarray:
    return np.random.default_rng(0).random((count, *SAMPLE), np.float32)


def saving(writer: str, view: str, path: str) -> harness.Step:
    import torch

    data = torch.from_numpy(samples(400))
    chosen = data[:25] if view == "first" else data[::16]
    return {
        "torch.save": lambda: torch.save(chosen, path),
        "clone, torch.save": lambda: torch.save(chosen.clone(), path),
        "slimskip.save": lambda: save(chosen, path),
    }[writer]


def slice_sizes(folder: Path) -> Table:
    rows = []
    writers = [("torch.save", ".pt"), ("clone, torch.save", ".pt")]
    writers += [("slimskip.save", ".pt"), ("slimskip.save", ".safetensors")]
    for view, written in (("first", "data[:25]"), ("strided", "data[::16]")):
        for writer, suffix in writers:
            path = folder / f"slice{suffix}"
            options = {"writer": writer, "view": view, "path": str(path)}
            peak = harness.peak_mib(harness.Case("benchmarks.storage:saving", options))
            size = path.stat().st_size
            excess = size / (25 * SAMPLE_BYTES) - 1
            name = f"`{written}`, {writer}, {suffix}"
            rows.append([name, f"{size / MIB:.1f}", f"{excess:.3%}", f"{peak:.1f}"])
    columns = ["", "File MiB", "Over the data", "Peak MiB"]
    return Table("Saving 25 of 400 samples", columns, rows)


def added_mib(task: str, *arguments: object) -> float:
    """The peak that `task` adds to the imports in a fresh process.

    The harness warms up first, which would hide pages that stay mapped and buffers that are kept.
    """
    command = [sys.executable, "-m", "benchmarks.storage", task, *map(str, arguments)]
    return float(subprocess.check_output(command, cwd=harness.ROOT, text=True))


def run_task(task: str, *arguments: str) -> float:
    if task == "torch map":
        import torch
    Path("/proc/self/clear_refs").write_text("5")
    before = harness.status_mib("VmRSS")
    if task == "command":
        with contextlib.redirect_stdout(io.StringIO()):
            if cli.main(arguments):
                raise SystemExit(1)
    elif task == "numpy map":
        write_shards({"data": np.load(arguments[0], mmap_mode="r")}, arguments[1], 25)
    elif task == "torch map":
        write_shards({"data": torch.load(arguments[0], mmap=True)}, arguments[1], 25)
    else:
        for batch in ShardLoader(arguments[0], int(arguments[1])):
            batch["data"].max()
    return harness.status_mib("VmHWM") - before


def memory(folder: Path) -> Table:
    rows: dict[str, list[float]] = {}
    block, shards = samples(10), folder / "shards"
    for count in (340, 3400):
        npy = folder / "data.npy"
        data = np.lib.format.open_memmap(npy, "w+", np.float32, (count, *SAMPLE))
        data.reshape(-1, *block.shape)[:] = block
        del data
        for suffix in (".npy", ".safetensors", ".pt"):
            source = npy.with_suffix(suffix)
            if source != npy:
                save(np.load(npy, mmap_mode="r"), source)
            tasks = {
                f"`slimskip shard` from {suffix}": ("command", "shard", source, shards, "-n25")
            }
            if suffix == ".npy":
                tasks["`write_shards` from `np.load(mmap_mode='r')`"] = "numpy map", source, shards
            if suffix == ".pt":
                tasks["`write_shards` from `torch.load(mmap=True)`"] = "torch map", source, shards
            for name, task in tasks.items():
                shutil.rmtree(shards, ignore_errors=True)
                rows.setdefault(name, []).append(added_mib(*task))
            if source != npy:
                source.unlink()
        rows.setdefault("One epoch, batches of 56 MiB", []).append(added_mib("epoch", shards, 50))
        shutil.rmtree(shards)
        npy.unlink()
    cells = [[name, *(f"{size:.0f}" for size in sizes)] for name, sizes in rows.items()]
    return Table("Resident MiB added to the imports", ["", "0.4 GB", "4 GB"], cells)


def write_many_shards(folder: Path) -> None:
    """Copies of one tiny shard, since `write_shards` would wait for the disk after each."""
    count = 100_000
    write_shards({"x": np.zeros((25, 4), np.float32)}, folder, 25)
    index = json.loads((folder / "index.json").read_text())
    first = index["shards"][0]
    data = (folder / first["file"]).read_bytes()
    index["shards"] = [{**first, "file": f"shard-0-{i:06d}.safetensors"} for i in range(count)]
    index["samples"] = 25 * count
    for shard in index["shards"]:
        (folder / shard["file"]).write_bytes(data)
    (folder / "index.json").write_text(json.dumps(index))


def time_opening(folder: Path) -> Table:
    write_many_shards(folder)
    seconds = statistics.median(
        _timed(lambda: next(iter(ShardLoader(folder, 50)))) for _ in range(3)
    )
    title = "Opening a set, checking every file's size and reading a batch"
    return Table(title, ["Shards", "Seconds"], [["100,000", f"{seconds:.2f}"]])


def _timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def write_large_shards(folder: Path) -> None:
    import torch

    block = samples(25)
    write_shards(({"x": block} for _ in range(80)), folder, 25)
    for path in folder.glob("*.safetensors"):
        torch.save(torch.from_numpy(block), path.with_suffix(".pt"))
    os.sync()


def time_batches(folder: Path, rounds: int = 5) -> Table:
    import safetensors.torch
    import torch

    write_large_shards(folder)
    paths = sorted(folder.glob("*.safetensors"))
    pairs = np.random.default_rng(0).permutation(np.array(paths)).reshape(-1, 2)
    buffer = np.ones((2, 25 * SAMPLE_BYTES), np.uint8)

    def with_cat(read: Callable[[Path], torch.Tensor]) -> None:
        for pair in pairs:
            torch.cat([read(path) for path in pair])

    def raw_reads() -> None:
        for pair in pairs:
            for path, half in zip(pair, buffer, strict=True):
                with path.open("rb", buffering=0) as file:
                    file.seek(-len(half), 2)
                    file.readinto(half)

    def epoch(loader: ShardLoader) -> None:
        for _ in loader:
            pass

    def new_loader(**options: int) -> ShardLoader:
        return ShardLoader(folder, 50, framework="torch", **options)

    def epoch_with_checksums(loader: ShardLoader) -> None:
        loader._state.stamps[:] = 0  # forget which shards were verified
        epoch(loader)

    threaded, unthreaded = new_loader(), new_loader(prefetch=0)
    checking, checking_unthreaded = new_loader(), new_loader(prefetch=0)
    rivals = {
        "`torch.load` and `cat`": lambda: with_cat(lambda p: torch.load(p.with_suffix(".pt"))),
        "safetensors and `cat`": lambda: with_cat(lambda p: safetensors.torch.load_file(p)["x"]),
        "Raw reads into one buffer": raw_reads,
        "`ShardLoader`": lambda: epoch(threaded),
        "`ShardLoader`, `prefetch=0`": lambda: epoch(unthreaded),
        "Testing every checksum": lambda: epoch_with_checksums(checking),
        "Testing every checksum, `prefetch=0`": lambda: epoch_with_checksums(checking_unthreaded),
        "A new loader's first epoch": lambda: epoch(new_loader()),
    }
    times = [{name: _timed(rival) for name, rival in rivals.items()} for _ in range(1 + rounds)]
    rates = {n: len(pairs) / statistics.median(row[n] for row in times[1:]) for n in rivals}
    loading, _, raw, *_ = rates.values()
    rows = [
        [name, f"{rate:.0f}", f"{rate / loading:.1f}x", f"{rate / raw:.0%}"]
        for name, rate in rates.items()
    ]
    columns = ["", "A second", "Against `torch.load`", "Against raw"]
    return Table("Batches of two 28 MiB shards, from a warm cache", columns, rows)


def in_new_folder(measure: Callable[[Path], Table]) -> Table:
    with tempfile.TemporaryDirectory() as folder:
        return measure(Path(folder))


TABLES = {
    "slice": partial(in_new_folder, slice_sizes),
    "memory": partial(in_new_folder, memory),
    "index": partial(in_new_folder, time_opening),
    "speed": partial(in_new_folder, time_batches),
}

if __name__ == "__main__":
    print(run_task(*sys.argv[1:]))
