"""Taking the tensors out of a nest, and putting others in their places."""

from collections.abc import Callable, Sequence
from typing import Any

from slimskip.backends.protocols.types import Nest, Tensor


def split(
    leaves: Sequence[Any], is_tensor: Callable[[Any], bool], pack: Callable[[list[Any]], Nest]
) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Nest]]:
    """`DecoderOps.flatten`, given a nest's leaves. The function keeps none of the tensors alive."""
    others = {at: leaf for at, leaf in enumerate(leaves) if not is_tensor(leaf)}
    count = len(leaves)

    def rebuild(tensors: Sequence[Tensor]) -> Nest:
        remaining = iter(tensors)
        return pack([others[at] if at in others else next(remaining) for at in range(count)])

    return [leaf for at, leaf in enumerate(leaves) if at not in others], rebuild


def present(items: Sequence[Any]) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], list[Any]]]:
    """`split` for a list in which None stands for no tensor."""
    return split(items, lambda item: item is not None, list)
