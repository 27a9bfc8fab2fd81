"""Where a layer's forward pass comes to be recorded."""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow import internals
from slimskip.backends.tensorflow.planning import entry
from slimskip.backends.tensorflow.regions.eager import EagerRegions
from slimskip.backends.tensorflow.regions.marks import Regions
from slimskip.backends.tensorflow.regions.traced import TracedRegions


@tf.autograph.experimental.do_not_convert
def with_regions(function: Callable[[Regions], Any], layers: Iterable[Any]) -> Any:
    """`function(regions)`, which calls `layers`. Inside another such call, it joins that one."""
    graph = entry.current_graph()
    if isinstance(outer := entry.recording_in(graph), Regions):
        return function(outer)
    if graph is None and not internals.is_taping():
        return function(Regions())
    regions = EagerRegions() if graph is None else TracedRegions(entry.frozen_handles(layers))
    with entry.recorded_by(regions):
        return regions.run(lambda: function(regions))


def recompute(function: Callable[..., Any], layers: Iterable[Any], *inputs: Tensor) -> Any:
    """`function(*inputs)` as one region."""
    return with_regions(lambda regions: regions.recompute(function, *inputs), layers)
