"""A benchmark's result, and the usual way to get one: a race on memory and time."""

import statistics
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from benchmarks.harness import Case, process_figures, tensor_figures

ON_TENSORFLOW, ON_TORCH = {"KERAS_BACKEND": "tensorflow"}, {"KERAS_BACKEND": "torch"}
ENGINES = {
    "eager": "eager TensorFlow",
    "graph": "TensorFlow graph",
    "xla": "XLA",
    "torch": "Keras on torch",
}
RACE_COLUMNS = ["", "Peak MiB", "Smaller by", "Step ms", "Time", "Middle half"]
# How the names of slimskip's rows begin. All other rows are peers.
OURS = ("lean", "fast", "tiled", "slabs", "budget", "same budget")
COMPILED_PEER = "compiled `checkpoint`"
# When false, races leave out the rows whose names begin with "compiled".
with_compiled_rivals = ContextVar("with_compiled_rivals", default=True)


@dataclass
class Table:
    """A race also has `points`: each row's peak in MiB, and its time over the first row's."""

    title: str
    columns: list[str]
    rows: list[list[str]]
    points: dict[str, Sequence[float]] = field(default_factory=dict)
    machine: str = ""  # its CPU, and after a semicolon all else

    @property
    def cpu(self) -> str:
        return self.machine.partition(";")[0]

    def markdown(self) -> str:
        return f"**{self.title}**{self.cpu and f', on {self.cpu}'}\n\n{self.grid()}"

    def grid(self) -> str:
        rule = "|---|" + "--:|" * (len(self.columns) - 1)
        header, *rows = (
            "|" + "".join(f" {cell} |" if cell else " |" for cell in row)
            for row in [self.columns, *self.rows]
        )
        return "\n".join([header, rule, *rows])


def race(title: str, cases: Mapping[str, Case], *, rounds: int = 5, **settings: Any) -> Table:
    """The tensors of all cases against the first's. `settings` are `threads` and `env`."""
    if not with_compiled_rivals.get():
        cases = {name: case for name, case in cases.items() if not name.startswith("compiled")}
    return race_table(title, *tensor_figures(cases, rounds=rounds, **settings))


def race_of_processes(title: str, cases: Mapping[str, Case], **settings: Any) -> Table:
    """As `race`, for whole processes with the allocator as it ships."""
    return race_table(title, *process_figures(cases, rounds=5, **settings))


def race_table(
    title: str, peaks: Mapping[str, float], samples: Mapping[str, Sequence[float]]
) -> Table:
    """Times are divided round by round, which cancels a machine's slow drifts. Winners are bold."""
    table, first = Table(title, list(RACE_COLUMNS), []), next(iter(peaks))
    for name, peak in peaks.items():
        ratios = [ours / theirs for ours, theirs in zip(samples[name], samples[first], strict=True)]
        low, ratio, high = _quartiles(ratios)
        row = [name, mebibytes(peak), f"{peaks[first] / peak:.1f}x" if peak > 0 else ""]
        row += [f"{statistics.median(samples[name]) * 1000:.0f}", f"{ratio:.2f}"]
        table.rows.append([*row, "" if name == first else f"{low:.2f}–{high:.2f}"])
        table.points[name] = [round(peak, 2), round(ratio, 4)]
    for measure, column in enumerate(("Peak MiB", "Time")):
        values = [point[measure] for point in table.points.values()]
        winner, at = table.rows[values.index(min(values))], RACE_COLUMNS.index(column)
        winner[at] = f"**{winner[at]}**"
    return table


def is_ours(row: str) -> bool:
    return row.removeprefix("compiled ").startswith(OURS)


def saving(table: Table, rival: str) -> str:
    """How many times smaller than the first row, and at what share of its time."""
    (plain, _), (peak, ratio) = next(iter(table.points.values())), table.points[rival]
    return f"{plain / peak:.1f}x at {ratio:.2f}"


def side_by_side(races: Sequence[Table]) -> Table:
    """A row for each race, and a column for each rival of its first row."""
    rivals = list(dict.fromkeys(name for table in races for name in list(table.points)[1:]))
    rows = [
        [
            table.title,
            mebibytes(next(iter(table.points.values()))[0]),
            *(saving(table, name) if name in table.points else "" for name in rivals),
        ]
        for table in races
    ]
    return Table("", ["", "Plain MiB", *rivals], rows)


def backend_for(engine: str) -> dict[str, str]:
    return ON_TORCH if engine == "torch" else ON_TENSORFLOW


def mebibytes(size: float) -> str:
    return f"{size:.{0 if size >= 10 else 1}f}"


def _quartiles(values: list[float]) -> list[float]:
    return statistics.quantiles(values, method="inclusive") if len(values) > 1 else values * 3
