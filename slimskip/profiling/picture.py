"""Timelines as a PNG picture."""

import io
from collections.abc import Sequence

from slimskip.backends.frameworks import require
from slimskip.profiling.chart import COLOURS, label, outline, unit_for
from slimskip.profiling.run import Run


def png(reports: Sequence[Run]) -> bytes:
    # A bare Figure needs no display, and leaves the user's pyplot state alone.
    figure = require("matplotlib.figure", "plot").Figure(figsize=(9, 4.2), layout="constrained")
    axes = figure.subplots()
    unit, size = unit_for(reports)
    handles, labels = [], []
    for report, colour in zip(reports, COLOURS, strict=False):
        points = outline(report)
        times, sizes = [point[0] for point in points], [point[1] / size for point in points]
        handles += axes.step(times, sizes, where="post", color=colour, linewidth=1.2)
        labels.append(label(report))
        axes.fill_between(times, sizes, step="post", color=colour, alpha=0.12, linewidth=0)
        if report.peak_bytes is not None:
            axes.plot(report.peak_seconds, report.peak_bytes / size, "o", color=colour)
    axes.set(xlabel="seconds", ylabel=f"{unit} in use", xlim=(0, None), ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    columns = min(3, len(reports))
    legend = figure.legend(handles, labels, loc="outside upper left", ncols=columns, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a "$" in a name is no formula
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=130)
    return content.getvalue()
