"""What a layer can say about its forward pass."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow.regions.tree import Cutter, RegionTree
from slimskip.backends.tensorflow.values import Value


class Regions:
    """This base class records nothing. It serves a pass that nothing will differentiate."""

    def run(self, function: Callable[[], Any]) -> Any:
        return function()

    def mark(self, change: Callable[..., None], *tensors: Tensor) -> None:
        """Have `change(tree, *values)` called at this point of the recording."""

    def signal_done(self, results: Sequence[Tensor]) -> list[Tensor]:
        """`results`, for which later work can wait. A graph would start all branches at once."""
        return list(results)

    def wait_for_done(self, tensor: Tensor) -> Tensor:
        """`tensor`, once the results of the latest `signal_done` exist."""
        return tensor

    @contextlib.contextmanager
    def region(self) -> Iterator[None]:
        self.mark(RegionTree.enter)
        try:
            yield
        finally:
            self.mark(RegionTree.leave)

    def recompute(self, function: Callable[..., Any], *inputs: Tensor) -> Any:
        with self.region():
            return function(*inputs)

    def never_keep(self, tensor: Tensor) -> None:
        """Backward makes it again once, for all the regions that read it."""
        self.mark(lambda tree, value: tree.cheap.add(value), tensor)

    def keep_instead(self, whole: Tensor, pieces: Sequence[Tensor], cuts: Sequence[Cutter]) -> None:
        def change(tree: RegionTree, kept: Value, *values: Value) -> None:
            tree.keep_instead(kept, list(zip(values, cuts, strict=True)))

        self.mark(change, whole, *pieces)
