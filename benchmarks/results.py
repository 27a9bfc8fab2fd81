"""The tables of one machine, and their JSON file."""

import importlib.metadata
import json
import os
import platform
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.tables import Table

PACKAGES = {"torch": "torch", "tensorflow": "TensorFlow", "keras": "Keras"}


@dataclass
class Results:
    machine: str
    tables: dict[str, Table]


def describe_machine() -> str:
    info = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.*)", info, re.M)
    vectors = next((name for name in ("avx512f", "avx2") if name in info), None)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    parts = [f"{model[1] if model else platform.machine()}"]
    parts += [vectors.upper()] if vectors else []
    parts += [f"{os.cpu_count()} cores", f"{memory:.0f} GiB", f"Python {platform.python_version()}"]
    installed = importlib.metadata.packages_distributions()
    parts += [
        f"{name} {importlib.metadata.version(installed[package][0])}"
        for package, name in PACKAGES.items()
        if package in installed
    ]
    return ", ".join(parts)


def write(results: Results, path: Path) -> None:
    """A line for each table, so that a diff shows which ones changed."""
    lines = ",\n".join(
        f"{json.dumps(name)}: {json.dumps(asdict(table), ensure_ascii=False)}"
        for name, table in results.tables.items()
    )
    text = f'{{"machine": {json.dumps(results.machine)}, "tables": {{\n{lines}\n}}}}\n'
    path.write_text(text, encoding="utf-8")


def read(path: Path) -> Results:
    stored = json.loads(path.read_text(encoding="utf-8"))
    return Results(stored["machine"], {name: Table(**t) for name, t in stored["tables"].items()})
