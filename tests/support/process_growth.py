"""What steps add to the peak of a fresh process, with the allocator as it ships."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc")

_PEAK = """
import re, slimskip
from pathlib import Path

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024
"""
_STEPS = """
Path("/proc/self/clear_refs").write_text("5")
before = peak()
for _ in range(3):
    step()
print(peak() - before)
"""
_PROFILE = """
slimskip.profile(lambda: None)
step()
Path("/proc/self/clear_refs").write_text("5")
before = peak()
print(slimskip.profile(step).peak_bytes, peak() - before)
"""


def peak_and_growth(script, **variables):
    """The peak that `profile` finds, and what it adds. `script` defines `step`. Both are bytes."""
    return tuple(map(int, output_of(script + _PEAK + _PROFILE, **variables).split()))


def growth(script, **variables):
    """The bytes that the first three calls of `step` add."""
    return int(output_of(script + _PEAK + _STEPS, **variables))


def output_of(script, **variables):
    tuning = ("MALLOC_", "GLIBC_TUNABLES", "LD_PRELOAD")
    stock = {name: value for name, value in os.environ.items() if not name.startswith(tuning)}
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[2],
        env=stock | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
