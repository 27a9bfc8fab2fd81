"""The parts of a Keras graph that run lean, each in place of its own calls.

A part takes the fused passes if its layers are recognised at the time of the call. Otherwise it
hands them to a `SkipConcat` or a `SkipSum`, which the model neither lists nor saves.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from slimskip.backends.keras import internals
from slimskip.backends.keras.scope import without_autocast
from slimskip.layers.checks import Mode
from slimskip.layers.conversion_findings import Path
from slimskip.layers.dense_options import LayerModules, StageModules
from slimskip.layers.keras import fused
from slimskip.layers.keras.converted import stages
from slimskip.layers.keras.converted.graph import Call, Graph, Region, Symbol, last_uses
from slimskip.layers.keras.dispatch import keras, shortfall, supports
from slimskip.layers.keras.skip_concat import SkipConcat
from slimskip.layers.keras.skip_sum import SkipSum


class Branch(keras.layers.Layer):
    """A region of the graph as one layer."""

    def __init__(self, region: Region) -> None:
        super().__init__(name="branch", dtype=region.result.dtype)
        internals.converts_inputs.set(self, False)  # each layer inside casts for itself
        operations = {id(call.operation): call.operation for call in region.calls}
        self.inner = [each for each in operations.values() if isinstance(each, keras.Layer)]
        # Behind a function, Keras does not try to track the graph's objects.
        dying = last_uses(region.calls, [region.result])
        self._describe: Callable[[], tuple[Region, list[list[int]]]] = lambda: (region, dying)
        self.built = True

    def call(self, x: Any, training: bool | None = None) -> Any:
        region, dying = self._describe()
        values = {id(region.source): x}
        for call, keys in zip(region.calls, dying, strict=True):
            call.run(values, self, training)
            for key in keys:
                del values[key]
        return values[id(region.result)]

    def compute_output_spec(self, x: Any, training: bool | None = None) -> Any:
        result = self._describe()[0].result
        return keras.KerasTensor(result.shape, result.dtype)


class Part(ABC):
    """Calls that make `outputs` from `sources`, and nothing else that is needed outside.

    `sequence` has the calls in the order of the lean pass, and `calls` in that of the graph.
    """

    kind: str

    def __init__(
        self, sequence: Sequence[Call], sources: Sequence[Symbol], outputs: Sequence[Symbol]
    ) -> None:
        self.sequence = sequence
        self.calls = sorted(sequence, key=lambda call: call.position)
        self.sources, self.outputs = list(sources), list(outputs)
        # In plain ops, a concatenation may also read the pieces of a source.
        made = {id(symbol) for call in sequence for symbol in call.outputs}
        self.inputs = [s for call in sequence for s in call.inputs if id(s) not in made]
        self.position = self.calls[-1].position
        self.name: str = self.calls[-1].operation.name
        self._general: dict[Mode, Any] = {}

    @abstractmethod
    def compute(self, mode: Mode, training: bool | None, inputs: list[Any]) -> list[Any]:
        """The values of `outputs`."""

    def why_not_fused(self) -> str | None:
        """None if its layers suit the fused passes, and empty if its kind has no such pass."""
        return ""

    def explain(self) -> tuple[Path, str]:
        """The path that `compute` would take now, and why it takes no better one."""
        reason = self.why_not_fused()
        if reason is None and (reason := shortfall("dense")) is None:
            return "fused", ""
        return ("plain", lack) if (lack := shortfall("skips")) else ("replay", reason)

    @abstractmethod
    def make_general(self, **options: Any) -> Any:
        """The skip layer that replays the calls."""

    def replay(self, mode: Mode, training: bool | None, inputs: Any) -> Any:
        if mode not in self._general:
            layer = self.make_general(mode=mode, dtype=self.outputs[0].dtype, name=self.name)
            internals.converts_inputs.set(layer, False)
            layer.built = True
            self._general[mode] = layer
        return self._general[mode](inputs, training=training)

    def fuse(self, function: Any, x: Any, stage: StageModules, training: bool | None) -> Any:
        """Call one of the fused passes as the layer of `stage` would be called."""
        # The model's own policy would round the weights of layers that have a wider one.
        with without_autocast():
            x = keras.ops.cast(x, stage.convolution.compute_dtype)
            return function(x, training=bool(self.calls[0].training(training)))


class Chain(Part):
    """Layers whose results are concatenated. Each reads all before it, or only the last."""

    def __init__(
        self,
        graph: Graph,
        regions: Sequence[Region],
        merges: Sequence[Call],
        axis: int,
        *,
        dense: bool,
        new_first: bool,
    ) -> None:
        self.kind = "dense block" if dense else "chain block"
        self.regions, self.axis, self.dense, self.new_first = regions, axis, dense, new_first
        self.source, self.result = regions[0].source, merges[-1].outputs[0]
        calls = [*(call for region in regions for call in region.calls), *merges]
        pieces = [self.source, *(region.result for region in regions)]
        self._widths = [piece.shape[axis] for piece in pieces]
        ends = list(itertools.accumulate(self._widths))
        # Whatever else is tapped from outside is a slice of the result.
        spans = list(zip(pieces[1:], ends, ends[1:], strict=False))
        spans += [
            (merge.outputs[0], 0, end) for merge, end in zip(merges[:-1], ends[1:], strict=False)
        ]
        inside = set(calls)
        taps = [span for span in spans if graph.escapes(span[0], inside)]
        self._slices = [
            slice(ends[-1] - stop, ends[-1] - start) if new_first else slice(start, stop)
            for _, start, stop in taps
        ]
        super().__init__(calls, [self.source], [self.result, *(tap[0] for tap in taps)])

    def _recognise(self) -> list[LayerModules] | None:
        return (
            stages.as_layers(self.regions, self.axis) if self.dense and not self.new_first else None
        )

    def compute(self, mode: Mode, training: bool | None, inputs: list[Any]) -> list[Any]:
        if (layers := self._recognise()) and supports("dense"):
            block = partial(fused.fused_block, layers=layers, fast=mode == "fast")
            result = self.fuse(block, inputs[0], layers[0].stages[0], training)
        else:
            result = self.replay(mode, training, inputs[0])
        leading = (slice(None),) * self.axis
        return [result, *(result[(*leading, span)] for span in self._slices)]

    def why_not_fused(self) -> str | None:
        if self._recognise():
            return None
        if self.new_first:
            return "new features come first"
        return stages.why_not_fused(self.regions, self.axis) if self.dense else ""

    def make_general(self, **options: Any) -> Any:
        layer = SkipConcat(
            [Branch(region) for region in self.regions],
            connect="dense" if self.dense else "chain",
            new_first=self.new_first,
            axis=self.axis,
            **options,
        )
        # Building tells it the widths, so that its first call needs no second buffer.
        layer.build(self.source.shape)
        return layer


class Stretch(Part):
    """A transition, or one convolution of a stem with the steps after it."""

    def __init__(self, kind: str, region: Region, axis: int) -> None:
        self.kind, self.region, self.axis = kind, region, axis
        super().__init__(region.calls, [region.source], [region.result])

    def compute(self, mode: Mode, training: bool | None, inputs: list[Any]) -> list[Any]:
        stage = stages.as_transition(self.region, self.axis)
        sizes = [size for at, size in enumerate(inputs[0].shape) if at not in (0, self.axis)]
        if stage is None or 1 in sizes or not supports("dense"):
            return [self.replay(mode, training, inputs)]
        transition = partial(fused.fused_transition, stage=stage)
        return [self.fuse(transition, inputs[0], stage, training)]

    def why_not_fused(self) -> str | None:
        if stages.as_transition(self.region, self.axis):
            return None
        return "" if self.kind == "stem" else stages.why_not_fused([self.region], self.axis)

    def make_general(self, **options: Any) -> Any:
        return SkipSum([Branch(self.region)], gate=None, **options)


class Sum(Part):
    kind = "sum"

    def __init__(self, branches: Sequence[Region], total: Call) -> None:
        self.branches = branches
        calls = [*(call for branch in branches for call in branch.calls), total]
        super().__init__(calls, [branch.source for branch in branches], total.outputs)

    def compute(self, mode: Mode, training: bool | None, inputs: list[Any]) -> list[Any]:
        return [self.replay(mode, training, inputs)]

    def make_general(self, **options: Any) -> Any:
        branches = [Branch(branch) if branch.calls else None for branch in self.branches]
        return SkipSum(branches, gate=None, **options)
