"""Run every CPU benchmark, one after another: `python -m benchmarks`."""

import subprocess
import sys

from benchmarks.harness import ROOT

NAMES = ["dense", "skips_torch", "skips_keras", "decoder", "convert"]
NAMES += ["profiler", "tiling", "storage"]

failed = [
    name
    for name in NAMES
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], cwd=ROOT).returncode
]
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
