"""Memory against time: a panel for each race, and a named point for each rival."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from matplotlib.ticker import LogLocator, NullFormatter
from matplotlib.transforms import Bbox

from benchmarks.tables import Table, is_ours

OUR_STYLE = {"color": "#0b6fb8", "marker": "o"}
PEER_STYLE = {"color": "#5c5c5c", "marker": "s"}
COLUMNS = 3
# Where a name may go, in points from its marker, nearest first.
PLACES = [(side * 6, rise) for rise in (0, 12, -12, 22, -22, 32, -32) for side in (1, -1)]


def draw(races: Sequence[Table], path: Path) -> None:
    columns, rows = min(COLUMNS, len(races)), math.ceil(len(races) / COLUMNS)
    figure = Figure(figsize=(4.2 * columns, 3.5 * rows), dpi=130, layout="constrained")
    canvas = FigureCanvasAgg(figure)
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(len(races))]
    for panel, table in zip(panels, races, strict=True):
        _draw_points(panel, table)
    canvas.draw()  # names are placed on the finished layout
    figure.set_layout_engine("none")
    for panel, table in zip(panels, races, strict=True):
        _name_points(panel, table)
    figure.savefig(path, metadata={"Software": None})


def _style(name: str) -> dict[str, str]:
    return OUR_STYLE if is_ours(name) else PEER_STYLE


def _draw_points(panel: Axes, table: Table) -> None:
    for name, (peak, ratio) in table.points.items():
        panel.plot(ratio, peak, markersize=6, **_style(name))
    ratios = [ratio for _, ratio in table.points.values()]
    room = 0.1 + 0.45 * (max(ratios) - min(ratios))
    panel.set(yscale="log", xlim=(max(0, min(ratios) - room), max(ratios) + room))
    panel.margins(y=0.12)
    panel.axvline(1, color="#bbbbbb", linewidth=0.8, zorder=0)
    panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    panel.yaxis.set_major_formatter("{x:g}")
    panel.yaxis.set_minor_formatter(NullFormatter())
    panel.set(xlabel="Time, over plain code's", ylabel="Peak MiB")
    panel.set_title(textwrap.fill(table.title.replace("`", ""), 46), fontsize=10)
    panel.spines[["top", "right"]].set_visible(False)


def _name_points(panel: Axes, table: Table) -> None:
    """Each name takes the nearest place in the panel that covers no marker or other name."""
    centres = [panel.transData.transform((ratio, peak)) for peak, ratio in table.points.values()]
    taken = [Bbox([centre - 6, centre + 6]) for centre in centres]
    for name, (peak, ratio) in table.points.items():
        text = f"slimskip, {name}" if is_ours(name) else name.replace("`", "")
        options = {"textcoords": "offset points", "va": "center", "fontsize": 8.5}
        label = panel.annotate(text, (ratio, peak), (0, 0), color=_style(name)["color"], **options)
        label.set_path_effects([withStroke(linewidth=3, foreground="white")])
        for place in [*PLACES, PLACES[0]]:
            label.set(position=place, ha="left" if place[0] > 0 else "right")
            box = label.get_window_extent()
            inside = panel.bbox.x0 <= box.x0 and box.x1 <= panel.bbox.x1
            if inside and not box.count_overlaps(taken):
                break
        taken.append(box)
        if label.get_position()[1]:  # a name that had to move gets a line to its marker
            line = {"arrowstyle": "-", "linewidth": 0.6, "color": label.get_color(), "shrinkA": 0}
            panel.annotate("", (ratio, peak), label.get_position(), arrowprops=line, **options)
