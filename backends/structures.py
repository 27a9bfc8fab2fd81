"""A model's result: one tensor, or tuples, lists, dicts and dataclasses of them."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any


def children_of(node: Any) -> Mapping[Any, Any] | None:
    if isinstance(node, Mapping):
        return node
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if dataclasses.is_dataclass(type(node)) and not hasattr(node, "shape"):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def flatten(structure: Any) -> list[Any]:
    if (children := children_of(structure)) is None:
        return [] if structure is None else [structure]
    return [leaf for child in children.values() for leaf in flatten(child)]


def rebuild(structure: Any, leaves: Iterator[Any]) -> Any:
    """`structure` with other leaves, and of the same classes."""
    if (children := children_of(structure)) is None:
        return None if structure is None else next(leaves)
    items = {key: rebuild(child, leaves) for key, child in children.items()}
    if isinstance(structure, tuple):
        return getattr(structure, "_make", type(structure))(items.values())
    if isinstance(structure, Mapping) and not isinstance(structure, MutableMapping):
        return items
    result = copy.copy(structure)  # a subclass may want anything in its constructor
    for key, item in items.items():
        if isinstance(result, list | MutableMapping):
            result[key] = item
        else:
            object.__setattr__(result, key, item)  # it may be frozen
    return result


def map_leaves(function: Callable[[Any], Any], structure: Any) -> Any:
    return rebuild(structure, map(function, flatten(structure)))


def match(structure: Any, other: Any) -> list[Any]:
    """The leaves of `other` in the order of `structure`'s, whatever the order of its keys."""
    own, others = children_of(structure), children_of(other)
    if own is None and others is None:
        return [] if structure is None else [other]
    if own is not None and others is not None and set(own) == set(others):
        return [leaf for key in own for leaf in match(own[key], others[key])]
    raise ValueError(
        "`out` must be nested like the model's result, with one array for each tensor. "
        f"Received: {type(other).__name__} for {type(structure).__name__}"
    )
