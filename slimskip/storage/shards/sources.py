"""Several mapped files as one stream of paired chunks, for `slimskip shard`."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from slimskip import files
from slimskip.storage import attributes, objects, trees
from slimskip.storage.reading import read_views
from slimskip.storage.shards.chunks import UNNAMED_FIELD, common_length
from slimskip.storage.shards.index import Field
from slimskip.storage.views import View


class Sources:
    """Each field is its parts in all the files, joined in the order given."""

    def __init__(self, arguments: Sequence[str], wanted: Sequence[str] | None) -> None:
        self._parts: dict[str, list[View]] = defaultdict(list)
        self._paths: dict[str, list[Path]] = defaultdict(list)
        self._unnamed: list[Path] = []
        for argument in arguments:
            name, path = _split_argument(argument)
            # Checksums are verified, or damaged data would come out with fresh, valid ones.
            leaves = trees.leaves(read_views(path, mapped=True, verify=True))
            found = [(trees.name_of(trail), x) for trail, x in leaves if isinstance(x, View)]
            with files.naming(path):
                for trail, leaf in leaves:
                    if not wanted and (isinstance(leaf, trees.Foreign) or objects.is_text(leaf)):
                        kind = "an array of text" if objects.is_text(leaf) else leaf.name
                        raise ValueError(
                            f"{trees.name_of(trail)!r} cannot be a field; choose the others with "
                            f"--fields. Received: {kind!r:.200}"
                        )
                self._add(path, name, found, wanted)
        if missing := [name for name in wanted or () if name not in self._parts]:
            raise ValueError(f"No file has these fields. Received: --fields {' '.join(missing)}")
        totals = {name: sum(view.shape[0] for view in parts) for name, parts in self._parts.items()}
        if len(set(totals.values())) > 1:
            listed = (
                f"{name!r} has {total:,} samples in {', '.join(map(str, self._paths[name]))}"
                for name, total in totals.items()
            )
            raise ValueError(f"Fields must be of equal length. Received: {'; '.join(listed)}")
        self.samples = next(iter(totals.values()))

    def _add(
        self, path: Path, given: str, found: list[tuple[str, View]], wanted: Sequence[str] | None
    ) -> None:
        if not given and [name for name, _ in found] == [""]:
            self._unnamed.append(path)
        # part1.npy and part2.npy follow each other. x.npy and y.npy might be pairs instead.
        if len({re.sub("[0-9]+", "", path.stem) for path in self._unnamed}) > 1:
            raise ValueError(
                "Say which field each file holds, as in x=inputs.npy y=targets.npy; files of the "
                f"same field are joined. Received: {', '.join(map(str, self._unnamed))}"
            )
        named = [(".".join(filter(None, [given, name])) or UNNAMED_FIELD, v) for name, v in found]
        chosen = [(name, view) for name, view in named if not wanted or name in wanted]
        views = dict(chosen)
        if not views or len(views) < len(chosen) or not all(view.shape for view in views.values()):
            shapes = {name: list(view.shape) for name, view in named}
            raise ValueError(
                "It must hold distinctly named tensors whose first axis counts samples; choose "
                f"them with --fields. Received: {shapes!r:.500}"
            )
        common_length(views)
        for name, view in views.items():
            with files.naming(f"Field {name!r:.200}"):
                attributes.check_field(view)
            field = Field(view.dtype, view.shape[1:])
            first = self._parts[name][0] if self._parts[name] else view
            if field != Field(first.dtype, first.shape[1:]):
                raise ValueError(
                    f"Samples of {name!r} must be {Field(first.dtype, first.shape[1:])}, as in "
                    f"{self._paths[name][0]}. Received: {field}"
                )
            self._parts[name].append(view)
            self._paths[name].append(path)

    def __iter__(self) -> Iterator[dict[str, View]]:
        queues = {
            name: deque(v for v in parts if v.shape[0]) for name, parts in self._parts.items()
        }
        while all(queues.values()):
            heads = {name: queue.popleft() for name, queue in queues.items()}
            count = min(view.shape[0] for view in heads.values())
            yield {name: view.narrow(0, 0, count) for name, view in heads.items()}
            for name, view in heads.items():
                if view.shape[0] > count:
                    queues[name].appendleft(view.narrow(0, count, view.shape[0] - count))


def _split_argument(argument: str) -> tuple[str, Path]:
    name, equals, path = argument.partition("=")
    if not equals or "/" in name or Path(argument).exists():
        return "", Path(argument)
    return name, Path(path)
