"""File sizes, memory and speed of `save`, `write_shards` and `ShardLoader` (Linux).

    python -m benchmarks.storage [slice] [memory] [index] [speed]

The memory part needs 12 GB of free space in the temporary folder.
"""

import argparse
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
from pathlib import Path

import numpy as np

from benchmarks import harness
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


def slice_sizes(folder: Path) -> None:
    print("\n| 25 of 400 samples | File MiB | Over the data | Peak MiB |\n|---|--:|--:|--:|")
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
            print(f"| {name} | {size / MIB:.1f} | {excess:.3%} | {peak:.1f} |")


def added_mib(task: str, *arguments: object) -> float:
    """The peak that `task` adds to the imports in a fresh process.

    The harness warms up first, which would hide pages that stay mapped and buffers that are kept.
    """
    command = [sys.executable, "-m", "benchmarks.storage", "--task", task, *map(str, arguments)]
    return float(subprocess.check_output(command, cwd=harness.ROOT, text=True))


def run_task(task: str, *arguments: str) -> float:
    if task == "torch map":
        import torch
    Path("/proc/self/clear_refs").write_text("5")
    before = harness._status_mib("VmRSS")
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
    return harness._status_mib("VmHWM") - before


def memory(folder: Path) -> None:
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
    print("\n| Resident MiB added | 0.4 GB | 4 GB |\n|---|--:|--:|")
    for name, (small, large) in rows.items():
        print(f"| {name} | {small:.0f} | {large:.0f} |")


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


def time_opening(folder: Path) -> None:
    seconds = statistics.median(
        _timed(lambda: next(iter(ShardLoader(folder, 50)))) for _ in range(3)
    )
    print(f"\n100,000 shards: {seconds:.2f} s to open, check every size and read a batch")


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


def time_batches(folder: Path, rounds: int = 3) -> None:
    import safetensors.torch
    import torch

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
    print("\n| Two 28 MiB shards | Batches a second | Against `torch.load` | Against raw |")
    print("|---|--:|--:|--:|")
    for name, rate in rates.items():
        print(f"| {name} | {rate:.0f} | {rate / loading:.1f}x | {rate / raw:.0%} |")


PARTS = {
    "slice": [slice_sizes],
    "memory": [memory],
    "index": [write_many_shards, time_opening],
    "speed": [write_large_shards, time_batches],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--task", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.task:
        print(run_task(*arguments.task))
        return
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"unknown parts: {', '.join(unknown)}")
    for part in arguments.parts or PARTS:
        with tempfile.TemporaryDirectory() as folder:
            for stage in PARTS[part]:
                stage(Path(folder))


if __name__ == "__main__":
    main()
