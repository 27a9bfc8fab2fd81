"""Keeping replays in order where a model runs on several CUDA streams.

A replay runs on the stream of the node that needs it. Autograd orders streams only where gradients
cross them, so it knows nothing of what a replay reads or leaves for a later node.
"""

import torch
from torch import Tensor

from slimskip.backends.torch import internals


class Streams:
    """The streams on which a recording's ops ran. With only one, nothing needs doing."""

    __slots__ = ("_seen",)

    def __init__(self) -> None:
        self._seen: dict[tuple[int, int], torch.cuda.Stream] = {}

    def note(self, card: int) -> None:
        key = card, internals.raw_stream(card)
        if key not in self._seen:
            self._seen[key] = torch.cuda.current_stream(card)

    def wait(self) -> None:
        """What runs from now on comes after all that the other streams have been given."""
        if len(self._seen) > 1:
            for (card, _), stream in self._seen.items():
                if (current := torch.cuda.current_stream(card)) != stream:
                    current.wait_stream(stream)

    def borrow(self, tensor: Tensor) -> Tensor:
        """Once freed, its memory is not used again until the present stream has read it."""
        if len(self._seen) > 1 and (card := card_of(tensor)) is not None:
            tensor.record_stream(torch.cuda.current_stream(card))
        return tensor


def card_of(tensor: Tensor) -> int | None:
    return tensor.get_device() if tensor.is_cuda else None
