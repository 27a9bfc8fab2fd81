"""Whether a GPU would wait for the host, and what the paths without kernels give it to do.

None of this needs a GPU, and none of it is a GPU's speed.
"""

import statistics
from collections.abc import Sequence

from benchmarks.harness import Case, step_samples
from benchmarks.skips import in_torch
from benchmarks.tables import Table

Row = list[str]


def _timed(label: str, plain: Sequence[float], lean: Sequence[float]) -> Row:
    ratio = statistics.median(ours / theirs for ours, theirs in zip(lean, plain, strict=True))
    times = (f"{statistics.median(each) * 1e3:.1f} ms" for each in (plain, lean))
    return [label, *times, f"{ratio:.2f}"]


def _counted(label: str, plain: float, lean: float, form: str = "{:,}") -> Row:
    return [label, form.format(plain), form.format(lean), f"{lean / plain:.2f}"]


def host_rows() -> list[Row]:
    from benchmarks.kernel_host import seconds

    rows = []
    for layout, channels_last in (("default layout", False), ("channels last", True)):
        cases = {
            kind: Case(
                "benchmarks.kernel_host:step", {"kind": kind, "channels_last": channels_last}
            )
            for kind in ("plain", "lean")
        }
        label = f"Host time of a step with kernels, {layout}"
        rows.append(_timed(label, *seconds(cases, 151).values()))
    for label, forgetting in (
        ("Planning for a new input size", False),
        ("Recording every pass, once for each class of sizes", True),
    ):
        builder = "benchmarks.kernel_host:step_at_new_sizes"
        cases = {
            str(a): Case(builder, {"again": a, "forgetting": forgetting}) for a in (False, True)
        }
        pairs = zip(*seconds(cases, 13).values(), strict=True)
        extra = statistics.median(first - second for first, second in pairs)
        rows.append([label, "", f"{extra * 1e3:.1f} ms", ""])
    return rows


def rows_without_kernels() -> list[Row]:
    from benchmarks.kernel_costs import costs_without_kernels

    plain, lean = costs_without_kernels()
    return [
        _counted("Without kernels: launches", plain.launches, lean.launches),
        _counted("Without kernels: bytes moved", plain.moved / 1e9, lean.moved / 1e9, "{:.1f} GB"),
    ]


def skip_rows() -> list[Row]:
    rows = []
    for pool in ("average", "max"):
        cases = {
            way: in_torch("graph", pool=pool, batch=2, side=4, way=way) for way in ("loop", "lean")
        }
        label = f"Ten-node `SkipGraph` on 2x5x4x4, {pool} pooling"
        rows.append(_timed(label, *step_samples(cases, rounds=101).values()))
    return rows


def tensorflow_rows() -> list[Row]:
    from benchmarks.dense_products import product_counts

    return [_counted("Products of a 24-layer block on TensorFlow", *product_counts().values())]


def host() -> Table:
    rows = [*host_rows(), *rows_without_kernels(), *skip_rows(), *tensorflow_rows()]
    return Table("Found without a GPU", ["", "Plain", "Lean", "Ratio"], rows)


TABLES = {"host": host}
