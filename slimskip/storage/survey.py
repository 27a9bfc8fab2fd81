"""Which of a file's bytes are in use, whatever objects it holds beside its tensors."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from slimskip.storage.formats import pt
from slimskip.storage.formats.layout import lay_out
from slimskip.storage.formats.pickles.reading import Pickle
from slimskip.storage.reading import read_unchecked
from slimskip.storage.trees import Foreign
from slimskip.storage.views import View

_LONGEST_NAME = 200


class Survey:
    """`rewrite` is None unless it is a .pt file. `spare` counts the bytes that no tensor uses."""

    def __init__(self, path: Path, *, verify: bool) -> None:
        found = read_unchecked(path, mapped=True, verify=verify)
        self.rewrite = pt.Rewrite(found) if isinstance(found, Pickle) else None
        named = list(_named_views(found.tree if self.rewrite else found))
        self._names = {_where(view): name for name, view in reversed(named)}
        if self.rewrite:
            self.layout = self.rewrite.layout
            arrays = [view for _, view in named if view.is_array]
            self.used = self.layout.nbytes + sum(map(len, self.rewrite.whole.values()))
            self.used += sum(view.nbytes for view in arrays)
            self.views = [*dict.fromkeys(self.rewrite.views.values()), *arrays]
        else:
            self.views = list({view.identity: view for _, view in named}.values())
            self.layout = lay_out(self.views)
            self.used = self.layout.nbytes
        owners = {id(b.source.owner): b.source.owner.nbytes for b in self.layout.blocks}
        self.spare = sum(owners.values()) - self.layout.nbytes

    def name_of(self, view: View) -> str:
        return self._names.get(_where(view)) or "tensor"


def _where(view: View) -> object:
    return view.address, view.dtype, view.shape, view.strides


def _named_views(tree: object) -> Iterator[tuple[str, View]]:
    """The tree's views by name. It does not recurse, as a pickled model may be deep or cyclic."""
    waiting: list[tuple[str, Any]] = [("", tree)]
    seen = set()
    while waiting:
        name, node = waiting.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, View):
            yield name, node
            waiting.append((name, node.attributes))
        elif isinstance(node, Foreign):
            waiting += [(name, part) for part in reversed(node.parts)]
        elif isinstance(node, Namespace):
            waiting.append((name, vars(node)))
        elif isinstance(node, dict | list | tuple):
            items = list(node.items() if isinstance(node, dict) else enumerate(node))
            for key, value in reversed(items):
                label = key.name if isinstance(key, Foreign) else str(key)
                waiting.append((f"{name}.{label}"[-_LONGEST_NAME:] if name else label, value))
