"""Tables by name, the machine that measures them, and their JSON file."""

import importlib.metadata
import json
import os
import platform
import re
from dataclasses import asdict
from pathlib import Path

from benchmarks.tables import Table

PACKAGES = {"torch": "torch", "tensorflow": "TensorFlow", "keras": "Keras"}
VECTORS = {"avx512f": "AVX-512", "avx2": "AVX2"}

Results = dict[str, Table]


def describe_machine() -> str:
    info = Path("/proc/cpuinfo").read_text()
    fields = dict(re.findall(r"^(.+?)\s*: (.*)", info, re.M))
    cpu = re.sub(r"\((R|TM)\)| Processor", "", fields.get("model name", platform.machine()))
    if "cpu family" in fields:  # a virtual machine may leave the generation out of the name
        cpu += f" (family {fields['cpu family']}, model {fields['model']})"
    cpu += next((f" with {name}" for flag, name in VECTORS.items() if flag in info), "")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    parts = [f"{os.cpu_count()} cores", f"{memory:.0f} GiB", f"Python {platform.python_version()}"]
    installed = importlib.metadata.packages_distributions()
    parts += [
        f"{name} {importlib.metadata.version(installed[package][0])}"
        for package, name in PACKAGES.items()
        if package in installed
    ]
    return f"{cpu}; {', '.join(parts)}"


def write(results: Results, path: Path) -> None:
    """A line for each table, so that a diff shows which ones changed."""
    lines = ",\n".join(
        f"{json.dumps(name)}: {json.dumps(asdict(table), ensure_ascii=False)}"
        for name, table in results.items()
    )
    path.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")


def read(path: Path) -> Results:
    stored = json.loads(path.read_text(encoding="utf-8"))
    return {name: Table(**table) for name, table in stored.items()}
