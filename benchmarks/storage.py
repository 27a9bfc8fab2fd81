"""File sizes, memory and speed of `save`, `write_shards` and `ShardLoader` (Linux).

The memory table needs 8 GB of free space in the temporary folder.
"""

import contextlib
import io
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


def saving(writer: str, path: str) -> harness.Step:
    import torch

    data = torch.from_numpy(samples(400))
    chosen = data[:25]
    return {
        "torch.save": lambda: torch.save(chosen, path),
        "clone, torch.save": lambda: torch.save(chosen.clone(), path),
        "slimskip.save": lambda: save(chosen, path),
    }[writer]


def slice_sizes(folder: Path) -> Table:
    rows, path = [], folder / "slice.pt"
    for writer in ("torch.save", "clone, torch.save", "slimskip.save"):
        options = {"writer": writer, "path": str(path)}
        peak = harness.peak_mib(harness.Case("benchmarks.storage:saving", options))
        rows.append([writer, f"{path.stat().st_size / MIB:.1f}", f"{peak:.1f}"])
    return Table("Saving 25 of 400 samples", ["", "File MiB", "Peak MiB"], rows)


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
    elif task == "torch map":
        write_shards({"data": torch.load(arguments[0], mmap=True)}, arguments[1], 25)
    else:
        for batch in ShardLoader(arguments[0], int(arguments[1])):
            batch["data"].max()
    return harness.status_mib("VmHWM") - before


def memory(folder: Path) -> Table:
    rows, block = [], samples(10)
    source, shards = folder / "data.npy", folder / "shards"
    for count in (340, 3400):
        data = np.lib.format.open_memmap(source, "w+", np.float32, (count, *SAMPLE))
        data.reshape(-1, *block.shape)[:] = block
        del data
        added = (
            added_mib("command", "shard", source, shards, "-n25"),
            added_mib("epoch", shards, 50),
        )
        rows.append([f"{count * SAMPLE_BYTES / 1e9:.1f} GB", *(f"{each:.0f}" for each in added)])
        shutil.rmtree(shards)
    columns = ["Data", "`slimskip shard`", "An epoch in batches of 56 MiB"]
    return Table("Resident MiB added to the imports", columns, rows)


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

    def new_loader() -> ShardLoader:
        return ShardLoader(folder, 50, framework="torch")

    threaded = new_loader()
    rivals = {
        "`torch.load` and `cat`": lambda: with_cat(lambda p: torch.load(p.with_suffix(".pt"))),
        "safetensors and `cat`": lambda: with_cat(lambda p: safetensors.torch.load_file(p)["x"]),
        "Raw reads into one buffer": raw_reads,
        "`ShardLoader`": lambda: epoch(threaded),
        "Its first epoch, with checksums": lambda: epoch(new_loader()),
    }
    times = [{name: _timed(rival) for name, rival in rivals.items()} for _ in range(1 + rounds)]
    rates = {n: len(pairs) / statistics.median(row[n] for row in times[1:]) for n in rivals}
    columns, rows = ["", "A second"], [[name, f"{rate:.0f}"] for name, rate in rates.items()]
    return Table("Batches of two 28 MiB shards, from a warm cache", columns, rows)


def in_new_folder(measure: Callable[[Path], Table]) -> Table:
    with tempfile.TemporaryDirectory() as folder:
        return measure(Path(folder))


TABLES = {
    "slice": partial(in_new_folder, slice_sizes),
    "memory": partial(in_new_folder, memory),
    "speed": partial(in_new_folder, time_batches),
}

if __name__ == "__main__":
    print(run_task(*sys.argv[1:]))
