"""The result of a profile: comparing, saving and loading it."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from slimskip import files
from slimskip.backends.frameworks import require
from slimskip.files import PathLike
from slimskip.profiling import page, picture
from slimskip.profiling.records import Allocation
from slimskip.profiling.run import LayerUsage as LayerUsage  # pickles name it here
from slimskip.profiling.run import Run

FORMAT = "slimskip-profile-1"
MAX_RUNS = 8


class Report(Run):
    """A run that can be shown, compared and saved."""

    def _repr_html_(self) -> str:
        return Overlay((self,))._repr_html_()

    def overlay(self, *others: "Report") -> "Overlay":
        """This run and `others` on one chart, as for before and after."""
        return Overlay((self, *others))

    def save(self, path: PathLike) -> None:
        """Write a .png, .json or .html file."""
        Overlay((self,)).save(path)


@dataclass(frozen=True, repr=False)
class Overlay:
    """Several runs, drawn on one chart."""

    reports: Sequence[Report]

    def __post_init__(self) -> None:
        for report in self.reports:
            if not isinstance(report, Report):
                raise TypeError(
                    "An overlay takes results of `slimskip.profile`. "
                    f"Received: {type(report).__name__}"
                )
        if not 1 <= len(self.reports) <= MAX_RUNS:
            raise ValueError(
                f"An overlay holds from 1 to {MAX_RUNS} runs. Received: {len(self.reports)} runs"
            )

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self.reports))

    def _repr_html_(self) -> str:
        return page.fragment(self.reports)

    def save(self, path: PathLike) -> None:
        """Write a .png, .json or .html file. An old file is replaced only by a whole new one."""
        target = check_destination(path)
        if target.suffix.lower() == ".png":
            content = picture.png(self.reports)
        elif target.suffix.lower() == ".html":
            content = page.document(self.reports).encode(errors="backslashreplace")
        else:
            runs = [_describe(report) for report in self.reports]
            content = json.dumps({"format": FORMAT, "runs": runs}).encode()
        with files.naming(target), files.replacing(target) as file:
            file.write(content)


def check_destination(path: PathLike) -> Path:
    """Refuse a path that `save` could not write, which is worth knowing before a long run."""
    target = Path(path)
    if target.suffix.lower() not in (".png", ".json", ".html"):
        raise ValueError(f"The file name must end in .png, .json or .html. Received: {str(path)!r}")
    if not target.parent.is_dir() or target.is_dir():
        raise ValueError(f"Expected a file in a folder that exists. Received: {str(path)!r}")
    if target.suffix.lower() == ".png":
        require("matplotlib", "plot")
    return target


def _describe(report: Report) -> dict[str, object]:
    stored = {field.name: getattr(report, field.name) for field in dataclasses.fields(report)}
    return stored | {
        "allocations": [dataclasses.asdict(block) for block in report.allocations],
        "peak_bytes": report.peak_bytes,
        "peak_seconds": report.peak_seconds,
        "advice": report.advice,
        "timeline": report.timeline,
        "at_peak": [dataclasses.asdict(usage) for usage in report.at_peak],
    }


def load(path: PathLike) -> list[Report]:
    """The runs in a JSON file that `save` wrote."""
    content = Path(path).read_bytes()
    try:
        stored = json.loads(content)
        if stored["format"] != FORMAT:
            raise ValueError(f"its format is {stored['format']!r}")
        reports = [
            Report(
                str(run["name"]),
                str(run["framework"]),
                str(run["device"]),
                _finite(run["seconds"]),
                tuple(
                    Allocation(
                        int(_finite(block["nbytes"])),
                        _finite(block["start"]),
                        None if block["end"] is None else _finite(block["end"]),
                        str(block["layer"]),
                        str(block["op"]),
                        "backward" if block["phase"] == "backward" else "forward",
                        None if block["shape"] is None else tuple(map(int, block["shape"])),
                        None if block["dtype"] is None else str(block["dtype"]),
                    )
                    for block in run["allocations"]
                ),
                bool(run["kept_graph"]),
                tuple(map(str, run["blind_spots"])),
                bool(run.get("tiled")),
            )
            for run in stored["runs"]
        ]
        for report, run in zip(reports, stored["runs"], strict=True):
            if "advice" in run:  # it may rest on a trial of the model
                vars(report)["advice"] = str(run["advice"])
        return reports
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(
            f"Expected a profile that slimskip saved as JSON ({error!r}). Received: {str(path)!r}"
        ) from error


def _finite(number: float) -> float:
    if not abs(number) < 2**63:
        raise ValueError(f"{number} is out of range")
    return float(number)
