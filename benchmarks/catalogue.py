"""Every table by name. A topic is a module whose `TABLES` maps names to functions."""

import importlib
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

from benchmarks.tables import Table, with_compiled_rivals

TOPICS = (
    "capacity",
    "process",
    "slabs",
    "tiling",
    "dense",
    "planning",
    "skips",
    "quantised",
    "rows",
    "loss",
    "decoder",
    "recurrent",
    "readiness",
    "convert",
    "profiler",
    "storage",
    "compiler",
)


def table_names() -> list[str]:
    return [f"{topic}.{table}" for topic in TOPICS for table in _tables_of(topic)]


def measure(name: str, compiles: bool = True) -> Table:
    """In a process of its own, since some tables load a framework."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_here, name, compiles).result()


def _measure_here(name: str, compiles: bool) -> Table:
    with_compiled_rivals.set(compiles)
    topic, table = name.split(".")
    return _tables_of(topic)[table]()


def _tables_of(topic: str) -> dict[str, Callable[[], Table]]:
    return importlib.import_module(f"benchmarks.{topic}").TABLES
