"""How much `profile` adds to the peak of a fresh process, with the allocator as it ships."""

import os
import subprocess
import sys
from pathlib import Path

_MEASURE = """
import re, slimskip
from pathlib import Path

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

slimskip.profile(lambda: None)
step()
Path("/proc/self/clear_refs").write_text("5")
before = peak()
print(slimskip.profile(step).peak_bytes, peak() - before)
"""


def peak_and_growth(script, **variables):
    """`script` defines `step`. Both figures are bytes."""
    tuning = ("MALLOC_", "GLIBC_TUNABLES", "LD_PRELOAD")
    stock = {name: value for name, value in os.environ.items() if not name.startswith(tuning)}
    done = subprocess.run(
        [sys.executable, "-c", script + _MEASURE],
        cwd=Path(__file__).parents[2],
        env=stock | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return tuple(map(int, done.stdout.split()))
