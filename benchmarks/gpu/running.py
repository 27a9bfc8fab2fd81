"""Running one part in a process of its own, and following what it reports."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypedDict

from benchmarks.gpu.figures import FILE_VARIABLE

ROOT = Path(__file__).resolve().parents[2]
POLL_SECONDS = 0.25
MOST_LINES = 300


class Outcome(TypedDict):
    status: str
    seconds: int
    figures: list[dict[str, Any]]
    output: list[str]


def follow(call: str, seconds: float, dry_run: bool) -> Iterator[Outcome]:
    """The outcome so far, whenever there is a new figure, and at last the final one.

    A dry run has no time limit, since the limits are set for a machine with a GPU.
    """
    if seconds <= 0 and not dry_run:
        yield Outcome(status="not started", seconds=0, figures=[], output=[])
        return
    with tempfile.TemporaryDirectory() as folder:
        figures, log, started = Path(folder, "figures"), Path(folder, "log"), time.monotonic()
        figures.touch()

        def outcome(status: str) -> Outcome:
            whole_lines = figures.read_text().split("\n")[:-1]
            return Outcome(
                status=status,
                seconds=round(time.monotonic() - started),
                figures=[json.loads(line) for line in whole_lines],
                output=log.read_text(errors="replace").splitlines()[-MOST_LINES:],
            )

        with _worker(call, _environment(figures, dry_run), log) as process:
            seen = -1
            while process.poll() is None and (dry_run or time.monotonic() - started < seconds):
                if (size := figures.stat().st_size) != seen:
                    seen = size
                    yield outcome("running")
                time.sleep(POLL_SECONDS)
            code = process.poll()
        if code is None:
            yield outcome("ran out of time")
        else:
            has_failure = any("failed" in figure for figure in outcome("ended")["figures"])
            yield outcome("failed" if code or has_failure else "passed")


def _environment(figures: Path, dry_run: bool) -> dict[str, str]:
    environment = {
        **os.environ,
        FILE_VARIABLE: str(figures),
        "GPU_DRY_RUN": "1" if dry_run else "",
        "HF_HUB_OFFLINE": "1",
        "PYTHONFAULTHANDLER": "1",
        "PYTHONUNBUFFERED": "1",
        "SLIMSKIP_KERNELS": "auto",
        "TRITON_INTERPRET": str(int(dry_run)),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    return environment | ({"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"} if dry_run else {})


@contextlib.contextmanager
def _worker(call: str, environment: dict[str, str], log: Path) -> Iterator[subprocess.Popen]:
    """It gets a process group of its own, so that whatever it has started ends with it."""
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.gpu.worker", *call.split()],
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
