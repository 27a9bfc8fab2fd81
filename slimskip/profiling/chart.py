"""What the page and the picture share: colours, units and a timeline thinned for drawing."""

import itertools
from collections.abc import Sequence

from slimskip.backends.sizes import BYTE_UNITS, format_bytes
from slimskip.profiling.run import Run
from slimskip.text import printable

# Okabe and Ito's palette, which survives the common kinds of colour blindness.
COLOURS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777", "#8c6d31")
_COLUMNS = 1000


def unit_for(reports: Sequence[Run]) -> tuple[str, int]:
    highest = max(report.peak_bytes or 0 for report in reports)
    for unit, size in BYTE_UNITS:
        if highest >= 2 * size:
            return unit, size
    return "bytes", 1


def label(report: Run) -> str:
    peak = "unknown" if report.peak_bytes is None else format_bytes(report.peak_bytes)
    return f"{printable(report.name, 40)}: peak {peak}"


def outline(report: Run) -> list[tuple[float, int]]:
    """The timeline in a few thousand points. Columns keep their extremes, so no spike is lost."""
    if not report.timeline:
        return []
    width = max(report.seconds, 1e-9) / _COLUMNS
    points = [(0.0, 0)]
    for _, group in itertools.groupby(report.timeline, key=lambda point: point[0] // width):
        column = list(group)
        by_size = sorted(range(len(column)), key=lambda index: column[index][1])
        points += [column[i] for i in sorted({by_size[0], by_size[-1], len(column) - 1})]
    return [*points, (max(report.seconds, points[-1][0]), points[-1][1])]
