"""Reports as HTML: inline SVG and tables, with no script and nothing to fetch."""

import math
from collections.abc import Sequence
from html import escape

from slimskip.backends.sizes import format_bytes
from slimskip.profiling.chart import COLOURS, label, outline, unit_for
from slimskip.profiling.records import Allocation
from slimskip.profiling.run import Run

_WIDTH, _HEIGHT = 900, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 880, 14, 296
_HOVER_COLUMNS = 136
_OPEN_ROWS, _ALL_ROWS = 10, 300

# Text and rules take the surrounding colour, so a dark notebook needs no second theme.
_STYLE = """
.slimskip{font:15px/1.45 system-ui,sans-serif;max-width:960px;overflow-wrap:anywhere}
.slimskip h2{font-size:1.15em;margin:1.6em 0 .2em}
.slimskip p{margin:.4em 0}
.slimskip .legend{display:flex;flex-wrap:wrap;gap:.2em 1.6em}
.slimskip .key{display:inline-block;width:.8em;height:.8em;margin-right:.4em;border-radius:2px}
.slimskip .wide{overflow-x:auto}
.slimskip svg{width:100%;min-width:600px;height:auto;font-size:13px;fill:currentColor}
.slimskip .column{opacity:0}
.slimskip .column:hover{opacity:.15}
.slimskip table{border-collapse:collapse;width:100%;min-width:600px;font-size:.92em}
.slimskip th,.slimskip td{text-align:left;vertical-align:top;padding:.25em .8em .25em 0;
border-bottom:1px solid #8884}
.slimskip th:first-child{width:38%}
.slimskip .number{text-align:right;white-space:nowrap;font-variant-numeric:tabular-nums}
.slimskip .note{opacity:.75;font-size:.92em}
.slimskip summary{cursor:pointer;margin:.5em 0}
"""


def document(reports: Sequence[Run]) -> str:
    title = escape("Memory of " + ", ".join(report.name for report in reports))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{title}</title><style>:root{{color-scheme:light dark}}"
        "body{max-width:960px;margin:2em auto;padding:0 1em;font-family:system-ui,sans-serif}"
        f"</style></head><body><h1>Memory profile</h1>{fragment(reports)}</body></html>\n"
    )


def fragment(reports: Sequence[Run]) -> str:
    coloured = list(zip(reports, COLOURS, strict=False))
    legend = "".join(f"<span>{_key(colour)}{escape(label(r))}</span>" for r, colour in coloured)
    sections = "".join(_section(report, colour, reports[0]) for report, colour in coloured)
    return (
        f'<div class="slimskip tex2jax_ignore mathjax_ignore"><style>{_STYLE}</style>'
        f'<div class="legend">{legend}</div><div class="wide">{_chart(reports)}</div>'
        '<p class="note">Point at the chart to see which layer was allocating. A dot marks each '
        f"peak, and a bar under the axis a backward pass.</p>{sections}</div>"
    )


def _key(colour: str) -> str:
    return f'<span class="key" style="background:{colour}"></span>'


def _ticks(limit: float) -> list[float]:
    """Round values from zero to at least `limit`."""
    power = 10.0 ** math.floor(math.log10(limit / 6))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * 6 >= limit)
    return [step * index for index in range(math.ceil(limit / step) + 1)]


def _chart(reports: Sequence[Run]) -> str:
    unit, size = unit_for(reports)
    seconds = max(1e-6, *(report.seconds for report in reports))
    levels = _ticks(max(1, *(report.peak_bytes or 0 for report in reports)) / size)

    def x(time: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * time / seconds:.1f}"

    def y(count: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * count / size / levels[-1]:.1f}"

    parts = [
        f'<path d="M{_LEFT} {y(level * size)}H{_RIGHT}" stroke="#8885"/><text x="{_LEFT - 8}" '
        f'y="{y(level * size)}" dy="4" text-anchor="end">{level:g}</text>'
        for level in levels
    ]
    parts += [
        f'<text x="{x(time)}" y="{_BOTTOM + 24}" text-anchor="middle">{time:g}</text>'
        for time in _ticks(seconds)
        if time <= seconds
    ]
    parts.append(
        f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 3}" text-anchor="middle">seconds</text>'
        f'<text transform="translate(13 {(_TOP + _BOTTOM) / 2}) rotate(-90)" '
        f'text-anchor="middle">{unit} in use</text>'
    )
    for index, (report, colour) in enumerate(zip(reports, COLOURS, strict=False)):
        if report.peak_bytes is None:
            continue
        line = f"M{_LEFT} {_BOTTOM}" + "".join(f"H{x(t)}V{y(n)}" for t, n in outline(report))
        level = _BOTTOM + 4 + 3 * (index % 3)
        spans = report.backward_spans[:1000]
        bars = "".join(f"M{x(start)} {level}H{x(end)}" for start, end in spans)
        parts.append(
            f'<path d="{line}V{_BOTTOM}Z" fill="{colour}" opacity=".12"/>'
            f'<path class="timeline" d="{line}" fill="none" stroke="{colour}" stroke-width="1.4"/>'
            f'<path d="{bars}" stroke="{colour}" stroke-width="2.5"/>'
            f'<circle cx="{x(report.peak_seconds)}" cy="{y(report.peak_bytes)}" r="4" '
            f'fill="{colour}"/>'
        )
    tips = zip(*(_tips(report, seconds) for report in reports), strict=True)
    for column, lines in enumerate(tips):
        tip = escape("\n".join(filter(None, lines)))
        parts.append(
            f'<rect class="column" x="{x(seconds * column / _HOVER_COLUMNS)}" y="{_TOP}" '
            f'width="{(_RIGHT - _LEFT) / _HOVER_COLUMNS:.1f}" height="{_BOTTOM - _TOP}">'
            f"<title>{tip}</title></rect>"
        )
    summary = escape("Memory over time. " + ". ".join(map(label, reports)))
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{summary}">'
        f"{''.join(parts)}</svg>"
    )


def _tips(report: Run, seconds: float) -> list[str]:
    """For each column of the chart: the most in use, and the largest allocation made there."""
    width = seconds / _HOVER_COLUMNS
    largest: dict[int, Allocation] = {}
    for block in report.allocations:
        column = int(block.start / width)
        if column not in largest or block.nbytes > largest[column].nbytes:
            largest[column] = block
    levels: dict[int, list[int]] = {}
    for time, in_use in report.timeline:
        levels.setdefault(int(time / width), []).append(in_use)
    tips, carried, source = [], 0, ""
    for column in range(_HOVER_COLUMNS):
        inside = [carried, *levels.get(column, [])]
        carried = inside[-1]
        if column in largest:
            block = largest[column]
            source = f", {block.layer} ({block.phase}): {block.describe()}"
        running = report.timeline and column * width <= report.seconds
        tips.append(f"{report.name}: {format_bytes(max(inside))}{source}" if running else "")
    return tips


def _table(report: Run, limit: int) -> str:
    rows = "".join(
        f'<tr><td>{escape(layer)}</td><td class="number">{size}</td>'
        f'<td class="number">{share}</td><td>{escape(tensors)}</td></tr>'
        for layer, size, share, tensors in report.rows(limit, 4)
    )
    return (
        '<div class="wide"><table><tr><th>Alive at the peak</th><th class="number">Size</th>'
        f'<th class="number">Share</th><th>Tensors</th></tr>{rows}</table></div>'
    )


def _section(report: Run, colour: str, first: Run) -> str:
    summary = report.headline
    if report is not first and report.peak_bytes and first.peak_bytes:
        ratio = first.peak_bytes / report.peak_bytes
        change = f"{ratio:.1f}x smaller" if ratio >= 1 else f"{1 / ratio:.1f}x larger"
        summary += f"; {change} than {first.name}"
    # Backticks come in pairs in the advice. One in a layer's name can only shift the font.
    advice = "".join(
        f"<code>{escape(part)}</code>" if index % 2 else escape(part)
        for index, part in enumerate(report.advice.split("`"))
    )
    parts = [f"<h2>{_key(colour)}{escape(report.name)}</h2><p>{escape(summary)}</p>"]
    parts.append(f"<p><b>Advice:</b> {advice}</p>")
    parts += [f"<p><b>Not seen:</b> {escape(note)}</p>" for note in report.blind_spots]
    if report.at_peak:
        parts.append(_table(report, _OPEN_ROWS))
    if len(report.at_peak) > _OPEN_ROWS:
        parts.append(
            f"<details><summary>More layers</summary>{_table(report, _ALL_ROWS)}</details>"
        )
    return "".join(parts)
