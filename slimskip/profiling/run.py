"""What one step allocated, and what follows from that: its timeline, its peak and its advice."""

import textwrap
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

from slimskip.backends.sizes import format_bytes
from slimskip.profiling.advice import Case, advise
from slimskip.profiling.records import Allocation
from slimskip.profiling.subject import Subject
from slimskip.text import printable

_TABLE_ROWS = 8
_SUBJECT = "_subject"


@dataclass(frozen=True)
class LayerUsage:
    """The memory that one layer holds at the peak, largest block first."""

    layer: str
    nbytes: int
    allocations: tuple[Allocation, ...]

    def describe(self, limit: int) -> str:
        kinds = Counter(allocation.describe() for allocation in self.allocations)
        listed = [f"{count} x {kind}" if count > 1 else kind for kind, count in kinds.items()]
        more = f", and {len(listed) - limit} more" if len(listed) > limit else ""
        return ", ".join(listed[:limit]) + more


@dataclass(repr=False)
class Run:
    """What one step allocated on one device. Tensors that existed before it are not counted."""

    name: str
    framework: str
    device: str
    seconds: float
    allocations: tuple[Allocation, ...]
    kept_graph: bool = False
    blind_spots: tuple[str, ...] = ()
    tiled: bool = False

    @cached_property
    def timeline(self) -> tuple[tuple[float, int], ...]:
        """(seconds, bytes in use) after each allocation and each free."""
        changes = [(block.start, False, block.nbytes) for block in self.allocations]
        changes += [(b.end, True, -b.nbytes) for b in self.allocations if b.end is not None]
        points, in_use = [], 0
        for time, _, change in sorted(changes):
            in_use += change
            points.append((time, in_use))
        return tuple(points)

    @cached_property
    def _peak(self) -> tuple[float, int]:
        return max(self.timeline, key=lambda point: point[1], default=(0.0, 0))

    @property
    def peak_bytes(self) -> int | None:
        """The most bytes alive at once. None, never zero, if no allocation could be seen."""
        return self._peak[1] or None

    @property
    def peak_seconds(self) -> float:
        return self._peak[0]

    @cached_property
    def at_peak(self) -> tuple[LayerUsage, ...]:
        """What is alive at the peak, by layer, largest first."""
        time = self.peak_seconds
        layers = defaultdict(list)
        for block in sorted(self.allocations, key=lambda block: -block.nbytes):
            if block.start <= time and (block.end is None or block.end >= time):
                layers[block.layer].append(block)
        usages = [
            LayerUsage(layer, sum(block.nbytes for block in blocks), tuple(blocks))
            for layer, blocks in layers.items()
        ]
        return tuple(sorted(usages, key=lambda usage: -usage.nbytes))

    @property
    def backward_spans(self) -> list[tuple[float, float]]:
        """The stretches of time in which the backward pass was allocating."""
        spans: list[tuple[float, float]] = []
        inside = False
        for block in sorted(self.allocations, key=lambda block: block.start):
            if block.phase == "backward":
                spans.append((spans.pop()[0] if inside else block.start, block.start))
                inside = True
            elif not block.layer.startswith("("):  # a tape sums gradients outside any layer
                inside = False
        return spans

    @cached_property
    def advice(self) -> str:
        alive = [block for usage in self.at_peak for block in usage.allocations]
        subject = vars(self).pop(_SUBJECT, Subject())
        return advise(
            Case(self.allocations, alive, self.framework, self.kept_graph, self.tiled, subject)
        )

    def __getstate__(self) -> dict[str, object]:
        return {"advice": self.advice, **vars(self)}

    @property
    def headline(self) -> str:
        if self.peak_bytes is None:
            return "peak unknown"
        return (
            f"peak {format_bytes(self.peak_bytes)} on {self.device} ({self.framework}), "
            f"at {self.peak_seconds:.3g} s of {self.seconds:.3g} s"
        )

    def rows(self, limit: int, tensors: int) -> list[tuple[str, str, str, str]]:
        """The table of the peak: layer, bytes, share and tensors, with the rest in a last row."""
        shown, rest = self.at_peak[:limit], self.at_peak[limit:]
        rows = [(usage.layer, usage.nbytes, usage.describe(tensors)) for usage in shown]
        if rest:
            rows.append((f"{len(rest)} more", sum(usage.nbytes for usage in rest), ""))
        return [(a, format_bytes(size), f"{size / self._peak[1]:.0%}", b) for a, size, b in rows]

    def __repr__(self) -> str:
        lines = [f"{printable(self.name, 60)}: {self.headline}", ""]
        if self.at_peak:
            rows = [("Alive at the peak", "Size", "Share", "Tensors"), *self.rows(_TABLE_ROWS, 1)]
            width = min(44, max(len(printable(row[0], 44)) for row in rows))
            lines += [
                f"{printable(layer, width):<{width}}  {size:>10}  {share:>5}  "
                f"{printable(tensors, 80)}".rstrip()
                for layer, size, share, tensors in rows
            ]
            lines.append("")
        notes = [f"Not seen: {note}" for note in self.blind_spots] + [f"Advice: {self.advice}"]
        lines += [textwrap.fill(printable(n, 2000), 100, subsequent_indent="  ") for n in notes]
        return "\n".join(lines)


def prepare_advice(run: Run, subject: Subject) -> None:
    """The trials take seconds, so they wait until someone reads the advice."""
    vars(run)[_SUBJECT] = subject
