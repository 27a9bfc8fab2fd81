"""The rules for dense blocks: those of torchvision, timm and MONAI, and those of users."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from slimskip.backends.protocols.skips import SkipOps
from slimskip.backends.torch.guards import has_global_hooks
from slimskip.backends.torch.skips.ops import run_pass
from slimskip.layers.checks import Mode
from slimskip.layers.conversion_findings import Path
from slimskip.layers.torch import fused
from slimskip.layers.torch.converted import OneTensorRule
from slimskip.layers.torch.converted import steps as reading
from slimskip.layers.torch.converted.steps import Steps
from slimskip.layers.torch.user_layers import guess_width

# Set on a block whose reader is known to leave its output alone. Any other block returns a copy.
SHARES_OUTPUT = "_slimskip_lends_output"
# Set on a block whose bottlenecks are small beside the network's largest block.
KEEPS_BOTTLENECKS = "_slimskip_keeps_bottlenecks"

_LAYERS = {
    "torchvision.models.densenet._DenseLayer": (
        "norm1",
        "relu1",
        "conv1",
        "norm2",
        "relu2",
        "conv2",
    ),
    "timm.models.densenet.DenseLayer": ("norm1", "conv1", "norm2", "conv2"),
}


class DenseRule(OneTensorRule):
    """Layers that each read all features before them. The result is their concatenation."""

    kind = "dense block"

    def steps(self, block: Any) -> list[Steps | None]:
        """What each layer does to the concatenation; None if the layer itself has to be called."""
        raise NotImplementedError

    def replay(self, block: Any, x: Tensor) -> Tensor:
        layers = [steps for steps in self.steps(block) if steps is not None]
        return _replay_dense([(functools.partial(_on_concatenation, s), s) for s in layers], x)

    def must_stay_plain(self, module: Any) -> bool:
        first = next(iter(self.steps(module)), None)
        return first is not None and reading.writes_input(first)

    def run_lean(self, module: Any, mode: Mode, x: Tensor) -> Tensor:
        layers = self.recognise(module)
        if (
            layers
            and reading.suits(layers[0].stages[0].convolution, x)
            and fused.can_fuse(layers, x)
        ):
            fast = mode == "fast" or getattr(module, KEEPS_BOTTLENECKS, False)
            output = fused.fused_block(x, layers, fast=fast)
        else:
            output = self.replay(module, x)
        # Backward reads the output, so a reader that may work in place gets its own.
        shared = getattr(module, SHARES_OUTPUT, False) and not module._forward_hooks
        return output if shared or not output.requires_grad else output.clone()

    def explain(self, module: Any, mode: Mode) -> tuple[Path, str]:
        if self.must_stay_plain(module):
            return "left", reading.IN_PLACE
        if layers := self.recognise(module):
            norms = [stage.norm for layer in layers for stage in layer.stages if stage.norm]
            return (
                ("fused", "") if len(set(norms)) == len(norms) else ("replay", "a norm is shared")
            )
        odd = [steps for steps in self.steps(module) if steps and not reading.as_layer(steps)]
        return "replay", reading.why_not_fused(module, odd[0] if odd else ())

    def recognise(self, block: Any) -> list[fused.LayerModules]:
        layers = [None if steps is None else reading.as_layer(steps) for steps in self.steps(block)]
        known = [layer for layer in layers if layer is not None]
        return known if len(known) == len(layers) and not has_global_hooks() else []


class ListBlock(DenseRule):
    """torchvision and timm: each layer gets the list of features, and concatenates it itself."""

    def steps(self, block: Any) -> list[Steps | None]:
        return [self._steps(layer) for layer in block._modules.values()]

    def _steps(self, layer: Any) -> Steps | None:
        names = _LAYERS.get(reading.class_name(type(layer)))
        if not reading.is_named(layer, *_LAYERS) or tuple(layer._modules) != names:
            return None
        dropout = reading.FunctionalDropout(layer.drop_rate, layer.training)
        return [*layer._modules.values(), *([dropout] if layer.drop_rate > 0 else [])]

    def must_stay_plain(self, module: Any) -> bool:
        return False

    def replay(self, block: Any, x: Tensor) -> Tensor:
        layers = block._modules.values()
        return _replay_dense([(functools.partial(_on_list, each), [each]) for each in layers], x)


class MonaiBlock(DenseRule):
    """Each layer gets the concatenation, and returns it with its own features appended."""

    def steps(self, block: Any) -> list[Steps | None]:
        known = "monai.networks.nets.densenet._DenseLayer"
        return [
            reading.steps_of(layer.layers) if reading.is_named(layer, known) else None
            for layer in block._modules.values()
        ]

    def replay(self, block: Any, x: Tensor) -> Tensor:
        if all(self.steps(block)) and not has_global_hooks():
            return super().replay(block, x)
        # Someone wants to see a layer's whole result, so each concatenation has to exist.
        for layer in block._modules.values():
            x = reading.replay_steps([layer], x)
        return x

    def must_stay_plain(self, module: Any) -> bool:
        return any(steps and reading.writes_input(steps) for steps in self.steps(module))


class DescribedBlock(DenseRule):
    """A user's dense block, whose layers `describe` lists."""

    def __init__(self, describe: Callable[[Any], Any]) -> None:
        self.describe = describe

    def steps(self, block: Any) -> list[Steps | None]:
        found: list[Steps | None] = []
        for layer in self.describe(block):
            listed = isinstance(layer, list | tuple | nn.ModuleList)
            parts = list(layer) if listed else [layer]
            if not parts or not all(isinstance(part, nn.Module) for part in parts):
                raise TypeError(
                    "`dense_layers` must give a module, or a list of modules, for each layer. "
                    f"Received: {layer!r}"
                )
            found.append([step for part in parts for step in reading.steps_of(part)])
        return found

    def must_stay_plain(self, module: Any) -> bool:
        return any(steps and reading.writes_input(steps) for steps in self.steps(module))


def _on_list(layer: nn.Module, *features: Tensor) -> Any:
    return layer(list(features))


def _on_concatenation(steps: Steps, *features: Tensor) -> Tensor:
    return reading.run_steps(steps, torch.cat(features, 1))


def _replay_dense(layers: Sequence[tuple[Callable[..., Tensor], Steps]], x: Tensor) -> Tensor:
    def forward(ops: SkipOps, mode: str) -> Tensor:
        widths = [guess_width(nn.ModuleList(modules)) for _, modules in layers]
        collector = ops.collector(1, [None, *widths], False, True)
        pieces = [collector.append(x)]
        for function, modules in layers:
            pieces.append(collector.append(ops.recompute(function, modules, *pieces)))
        return collector.finish()  # type: ignore[no-any-return]

    return run_pass(forward, "lean")
