"""The parts of a Keras graph that take the fused passes, each in place of its own calls."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

from slimskip.backends.keras.scope import without_autocast
from slimskip.conversion.keras.fusing import stages
from slimskip.conversion.keras.graph import Graph, LayerNode, Region, Symbol, last_uses
from slimskip.layers.checks import Mode
from slimskip.layers.dense_options import StageModules
from slimskip.layers.keras import fused
from slimskip.layers.keras.dispatch import keras


class Part(ABC):
    """Calls that make `outputs` from `source`, and nothing else that is needed outside.

    `sequence` has the calls in the order of the fused pass, and `calls` in that of the graph.
    """

    kind: str

    def __init__(
        self, sequence: Sequence[LayerNode], source: Symbol, outputs: Sequence[Symbol]
    ) -> None:
        self.sequence, self.source, self.outputs = sequence, source, list(outputs)
        self.calls = sorted(sequence, key=lambda call: call.position)
        # If the calls run unfused, a concatenation may also read the pieces of the source.
        made = {id(symbol) for call in sequence for symbol in call.outputs}
        self.inputs = [s for call in sequence for s in call.inputs if id(s) not in made]
        self.dying = last_uses(self.calls, [*self.inputs, *outputs])
        self.position = self.calls[-1].position
        self.name: str = self.calls[-1].operation.name

    @abstractmethod
    def compute(self, mode: Mode, training: bool | None, x: Any) -> list[Any] | None:
        """The values of `outputs`, or None if the layers, as they are now, have to be called."""

    @abstractmethod
    def why_not_fused(self) -> str | None: ...

    def fuse(self, function: Any, x: Any, stage: StageModules, training: bool | None) -> Any:
        """Run a fused pass with the dtype and the `training` that its layers would get."""
        # The model's own policy would round the weights of layers that have a wider one.
        with without_autocast():
            x = keras.ops.cast(x, stage.convolution.compute_dtype)
            return function(x, training=bool(self.calls[0].training(training)))


class Block(Part):
    """Layers that each read all features before them, and append their own."""

    kind = "dense block"

    def __init__(
        self, graph: Graph, regions: Sequence[Region], merges: Sequence[LayerNode], axis: int
    ) -> None:
        self.regions, self.axis = regions, axis
        source, self.result = regions[0].source, merges[-1].outputs[0]
        calls = [*(call for region in regions for call in region.calls), *merges]
        pieces = [source, *(region.result for region in regions)]
        ends = list(itertools.accumulate(piece.shape[axis] for piece in pieces))
        # A tap is an inner tensor that is also read outside. Each is a slice of the result.
        spans = list(zip(pieces[1:], ends, ends[1:], strict=False))
        spans += [
            (merge.outputs[0], 0, end) for merge, end in zip(merges[:-1], ends[1:], strict=False)
        ]
        inside = set(calls)
        taps = [span for span in spans if graph.escapes(span[0], inside)]
        self._slices = [slice(start, stop) for _, start, stop in taps]
        super().__init__(calls, source, [self.result, *(tap[0] for tap in taps)])
        # The fused pass gives the weights their usual gradients, but not these tensors.
        rerouted = self.outputs[1:]
        if any(symbol is not source for symbol in self.inputs):
            rerouted = [*rerouted, *self.inputs]
        self._shown = any(_may_be_shown(graph, symbol, inside) for symbol in rerouted)

    def compute(self, mode: Mode, training: bool | None, x: Any) -> list[Any] | None:
        if not (layers := stages.as_layers(self.regions, self.axis)):
            return None
        block = partial(fused.fused_block, layers=layers, fast=mode == "fast")
        result = self.fuse(block, x, layers[0].stages[0], training)
        leading = (slice(None),) * self.axis
        return [result, *(result[(*leading, span)] for span in self._slices)]

    def why_not_fused(self) -> str | None:
        if self._shown:
            return "one of its inner tensors is exposed, and may be asked for its gradient"
        if stages.as_layers(self.regions, self.axis):
            return None
        return stages.why_not_fused(self.regions, self.axis)


class Transition(Part):
    kind = "transition"

    def __init__(self, region: Region, axis: int) -> None:
        self.region, self.axis = region, axis
        super().__init__(region.calls, region.source, [region.result])

    def compute(self, mode: Mode, training: bool | None, x: Any) -> list[Any] | None:
        stage = stages.as_transition(self.region, self.axis)
        if stage is None or 1 in [n for at, n in enumerate(x.shape) if at not in (0, self.axis)]:
            return None
        return [self.fuse(partial(fused.fused_transition, stage=stage), x, stage, training)]

    def why_not_fused(self) -> str | None:
        if stages.as_transition(self.region, self.axis):
            return None
        return stages.why_not_fused([self.region], self.axis)


def _may_be_shown(graph: Graph, symbol: Symbol, inside: set[LayerNode]) -> bool:
    """Whether the user may get hold of it: as a result, or through a layer that hands it on."""
    return graph.returns(symbol) or any(
        _may_be_shown(graph, call.outputs[0], inside)
        if stages.joins_one_tensor(call)
        else not stages.makes_a_new_tensor(call)
        for call in set(graph.readers(symbol)) - inside
    )
