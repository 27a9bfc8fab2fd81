"""A model's result: one tensor, or tuples, lists and dicts of them."""

from collections.abc import Iterator, Mapping
from typing import Any


def flatten(structure: Any) -> list[Any]:
    if isinstance(structure, Mapping):
        structure = list(structure.values())
    if isinstance(structure, list | tuple):
        return [leaf for item in structure for leaf in flatten(item)]
    return [] if structure is None else [structure]


def rebuild(structure: Any, leaves: Iterator[Any]) -> Any:
    """`structure` with other leaves."""
    if isinstance(structure, Mapping):
        return {key: rebuild(item, leaves) for key, item in structure.items()}
    if isinstance(structure, list | tuple):
        items = [rebuild(item, leaves) for item in structure]
        if hasattr(structure, "_fields"):
            return type(structure)(*items)
        return tuple(items) if isinstance(structure, tuple) else items
    return None if structure is None else next(leaves)


def match(structure: Any, other: Any) -> list[Any]:
    """The leaves of `other` in the order of `structure`'s, whatever the order of its keys."""
    if isinstance(structure, Mapping) and isinstance(other, Mapping):
        if structure.keys() == other.keys():
            return [leaf for key in structure for leaf in match(structure[key], other[key])]
    elif isinstance(structure, list | tuple) and isinstance(other, list | tuple):
        if len(structure) == len(other):
            return [leaf for pair in zip(structure, other, strict=True) for leaf in match(*pair)]
    elif not any(isinstance(each, Mapping | list | tuple) for each in (structure, other)):
        return [] if structure is None else [other]
    raise ValueError(
        "`out` must be nested like the model's result, with one array for each tensor. "
        f"Received: {type(other).__name__} for {type(structure).__name__}"
    )
