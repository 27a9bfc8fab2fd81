"""The rules for dense blocks: those of torchvision, timm and MONAI, and those of users."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from slimskip.backends.torch.internals import children, forward_hooks, has_global_hooks
from slimskip.conversion.findings import Path
from slimskip.conversion.torch.rules import obstacles
from slimskip.conversion.torch.rules.rule import OneTensorRule, run_planned
from slimskip.layers.checks import Mode
from slimskip.layers.dense_options import LayerModules, shares_a_norm
from slimskip.layers.torch import fused, stages, stock
from slimskip.layers.torch.stock import Steps

# Set on a block whose reader is known to leave its output alone. Any other block returns a copy.
SHARES_OUTPUT = "_slimskip_lends_output"  # pickles hold this name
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
    ends_stem = saves_output = True

    def steps(self, block: Any) -> list[Steps | None]:
        """What each layer does to the concatenation; None if the layer itself has to be called."""
        raise NotImplementedError

    def run_lean(self, module: Any, mode: Mode, x: Tensor) -> Any:
        layers = self.fused_layers(module)
        fits = layers and stages.suits(layers[0].stages[0].convolution, x)
        if not (fits and stages.can_fuse(layers, x)):
            return run_planned(module, x)
        fast = mode == "fast" or getattr(module, KEEPS_BOTTLENECKS, False)
        output = fused.fused_block(x, layers, fast=fast)
        # Backward reads the output, so a reader that may work in place gets its own.
        shared = getattr(module, SHARES_OUTPUT, False) and not forward_hooks(module)
        return output if shared or not output.requires_grad else output.clone()

    def explain(self, module: Any, mode: Mode) -> tuple[Path, str]:
        if layers := self.fused_layers(module):
            return ("planned", "a norm is shared") if shares_a_norm(layers) else ("fused", "")
        odd = [steps for steps in self.steps(module) if steps and not self._as_layer(steps)]
        return "planned", obstacles.why_not_fused(module, odd[0] if odd else ())

    def fused_layers(self, module: Any) -> list[LayerModules]:
        layers = [self._as_layer(steps) for steps in self.steps(module)]
        known = [layer for layer in layers if layer is not None]
        return known if len(known) == len(layers) and not has_global_hooks() else []

    def _as_layer(self, steps: Steps | None) -> LayerModules | None:
        return None if steps is None or obstacles.writes_input(steps) else stages.as_layer(steps)


class ListBlock(DenseRule):
    """torchvision and timm: each layer gets the list of features, and concatenates it itself."""

    def steps(self, block: Any) -> list[Steps | None]:
        return [self._steps(layer) for layer in stock.children_of(block)]

    def _steps(self, layer: Any) -> Steps | None:
        names = _LAYERS.get(stock.class_name(type(layer)))
        if not stock.is_named(layer, *_LAYERS) or tuple(children(layer)) != names:
            return None
        dropout = stages.FunctionalDropout(layer.drop_rate, layer.training)
        return [*stock.children_of(layer), *([dropout] if layer.drop_rate > 0 else [])]


class MonaiBlock(DenseRule):
    """Each layer gets the concatenation, and returns it with its own features appended."""

    def steps(self, block: Any) -> list[Steps | None]:
        known = "monai.networks.nets.densenet._DenseLayer"
        return [
            stock.steps_of(layer.layers) if stock.is_named(layer, known) else None
            for layer in stock.children_of(block)
        ]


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
            found.append([step for part in parts for step in stock.steps_of(part)])
        return found
