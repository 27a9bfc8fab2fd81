"""What a layer can say about its forward pass."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow.regions.layout import Cutter, Layout
from slimskip.backends.tensorflow.values import Value


class Regions:
    """As it stands, this class serves a pass that nothing will differentiate."""

    def run(self, function: Callable[[], Any]) -> Any:
        return function()

    def mark(self, change: Callable[..., None], *tensors: Tensor) -> None:
        """Have `change(layout, *values)` called at this point of the recording."""

    def end_turn(self, results: Sequence[Tensor]) -> list[Tensor]:
        """`results`, for which the next turn will wait. A graph would start all turns at once."""
        return list(results)

    def in_turn(self, tensor: Tensor) -> Tensor:
        """`tensor`, once the last turn has ended."""
        return tensor

    @contextlib.contextmanager
    def region(self) -> Iterator[None]:
        self.mark(Layout.enter)
        try:
            yield
        finally:
            self.mark(Layout.leave)

    def recompute(self, function: Callable[..., Any], *inputs: Tensor) -> Any:
        with self.region():
            return function(*inputs)

    def never_keep(self, tensor: Tensor) -> None:
        """Backward makes it again once, for all the regions that read it."""
        self.mark(lambda layout, value: layout.cheap.add(value), tensor)

    def keep_instead(self, whole: Tensor, pieces: Sequence[Tensor], cuts: Sequence[Cutter]) -> None:
        def change(layout: Layout, kept: Value, *values: Value) -> None:
            layout.keep_instead(kept, list(zip(values, cuts, strict=True)))

        self.mark(change, whole, *pieces)
