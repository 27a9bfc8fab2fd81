"""Leaving a file's foreign objects out of the tree that was read, and saying which they were."""

from argparse import Namespace
from collections import OrderedDict
from pathlib import Path
from typing import Any

from slimskip.backends.frameworks import warn
from slimskip.storage.formats.pickles.reading import as_leaf
from slimskip.storage.trees import Foreign, Trail, name_of
from slimskip.storage.views import View

_MOST_NAMED = 50


def without_foreign(tree: object, path: Path) -> Any:
    """`tree` must be within the limits of size. Its containers are changed in place."""
    left_out: list[str] = []

    def keeps(node: object, trail: Trail, role: str = "") -> bool:
        if isinstance(node, dict | list | tuple | set | Namespace):
            return True
        if isinstance(leaf := as_leaf(node), Foreign):
            place = f"{name_of(trail)!r:.200}" if trail else "the top level"
            left_out.append(f"{role}{place} ({leaf.name!r:.200})")
        return not isinstance(leaf, Foreign)

    def prune(node: Any, trail: Trail) -> Any:
        if isinstance(node, View):
            prune(node.attributes, trail)
        if isinstance(node, Namespace | OrderedDict):
            prune(vars(node), trail)
        if isinstance(node, dict):
            for key, value in list(node.items()):
                if keeps(key, trail, "an entry of ") and keeps(value, (*trail, key)):
                    node[key] = prune(value, (*trail, key))
                else:
                    del node[key]
        elif isinstance(node, set):
            node -= {member for member in node if not keeps(member, trail, "a member of ")}
        elif isinstance(node, list | tuple):  # None keeps the other items in their places
            places = (((*trail, index), item) for index, item in enumerate(node))
            return type(node)(prune(item, at) if keeps(item, at) else None for at, item in places)
        return node

    pruned = prune(tree, ())
    if left_out:
        more = f" and {len(left_out) - _MOST_NAMED:,} more" * (len(left_out) > _MOST_NAMED)
        warn(
            f"{path}: These are neither dense tensors nor plain values, and were left out with "
            f"all that they hold: {', '.join(left_out[:_MOST_NAMED])}{more}.",
            stacklevel=4,
        )
    return pruned
