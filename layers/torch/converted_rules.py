"""The rules for the blocks of torchvision, timm and MONAI, and for blocks that users describe."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from slimskip.backends.protocol_skips import SkipOps
from slimskip.backends.torch.guards import has_global_hooks
from slimskip.backends.torch.skip_ops import run_pass
from slimskip.layers.checks import Mode
from slimskip.layers.conversion_findings import Path
from slimskip.layers.torch import converted_stem as stem
from slimskip.layers.torch import converted_steps as reading
from slimskip.layers.torch import fused
from slimskip.layers.torch.converted import RULES, Converted, Rule, run_original
from slimskip.layers.torch.converted_steps import Steps
from slimskip.layers.torch.skip_units import guess_width

STEM = "stem"
# Set on a block whose reader is known to leave its output alone. Any other block returns a copy.
LENDS_OUTPUT = "_slimskip_lends_output"
# Set on a block whose bottlenecks are small beside the network's largest block.
KEEPS_BOTTLENECKS = "_slimskip_keeps_bottlenecks"

_IN_PLACE = "its first step works in place, and later steps see the changed input"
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


class OneTensorRule(Rule):
    """For a module that takes one batch. Other calls go to the module's own `forward`."""

    def run(self, module: Any, mode: Mode, /, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        if len(given) != 1 or not isinstance(given[0], Tensor) or given[0].ndim < 2:
            return run_original(module, *args, **kwargs)
        if given[0].is_meta or given[0].numel() == 0 or self.must_stay_plain(module):
            return run_original(module, *args, **kwargs)
        return self.run_lean(module, mode, given[0])

    def must_stay_plain(self, module: Any) -> bool:
        return False

    def run_lean(self, module: Any, mode: Mode, x: Tensor) -> Any:
        raise NotImplementedError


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
        lent = getattr(module, LENDS_OUTPUT, False) and not module._forward_hooks
        return output if lent or not output.requires_grad else output.clone()

    def explain(self, module: Any, mode: Mode) -> tuple[Path, str]:
        if self.must_stay_plain(module):
            return "left", _IN_PLACE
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


class TransitionRule(OneTensorRule):
    kind = "transition"

    def must_stay_plain(self, module: Any) -> bool:
        return not len(module) or reading.writes_input(list(module))

    def run_lean(self, module: Any, mode: Mode, x: Tensor) -> Tensor:
        steps = list(module._modules.values())
        stage = reading.as_transition(steps)
        if stage is None or not reading.suits(stage.convolution, x) or min(x.shape[2:]) < 2:
            return reading.replay_steps(steps, x)
        if not fused.can_fuse([fused.LayerModules((stage,))], x):
            return reading.replay_steps(steps, x)
        return fused.fused_transition(x, stage)

    def explain(self, module: Any, mode: Mode) -> tuple[Path, str]:
        if self.must_stay_plain(module):
            return "left", _IN_PLACE
        if reading.as_transition(list(module)) and not has_global_hooks():
            return "fused", ""
        return "replay", reading.why_not_fused(module, list(module))


class StemRule(OneTensorRule):
    """A `Sequential` that holds a stem: its children up to the first converted one."""

    kind = "stem"

    def split(self, module: Any) -> tuple[list[list[Any]], list[Any]]:
        """The stem's segments, and the children after them."""
        steps = list(module._modules.values())
        end = next((at for at, step in enumerate(steps) if isinstance(step, Converted)), len(steps))
        return stem.segments(steps[:end]), steps[end:]

    def run_lean(self, module: Any, mode: Mode, x: Tensor) -> Tensor:
        segments, rest = self.split(module)
        for segment in segments:
            x = stem.run_segment(segment, mode, x)
        return reading.run_steps(rest, x)

    def explain(self, module: Any, mode: Mode) -> tuple[Path, str]:
        if mode == "fast":
            return "replay", 'mode="fast" keeps the result of the convolution'
        for segment in filter(stem.holds_activations, self.split(module)[0]):
            if stem.recognise(segment) is None:
                names = [name for name, child in module.named_children() if child in segment]
                owner = nn.ModuleDict({name: module._modules[name] for name in names})
                return "replay", reading.why_not_fused(owner, segment)
        return "grouped", ""


class OsaRule(OneTensorRule):
    """timm's VoVNet block: a chain of convolutions, one concatenation, and a projection."""

    kind = "chain block"

    def run_lean(self, module: Any, mode: Mode, x: Tensor) -> Tensor:
        chain = "timm.models.vovnet.SequentialAppendList"
        if not reading.is_named(module.conv_mid, chain) or has_global_hooks():
            return WholeBlock().run(module, mode, x)  # type: ignore[no-any-return]
        return run_pass(functools.partial(self._run, module, x), mode)

    def _run(self, block: Any, x: Tensor, ops: SkipOps, mode: str) -> Tensor:
        links = [[link] for link in block.conv_mid]
        if block.conv_reduction is not None:
            links[0].insert(0, block.conv_reduction)
        store = ops.store(1, [None, *(guess_width(link[-1]) for link in links)], False, True)
        store.append(x)
        features = x
        for link in links:
            features = ops.recompute(
                functools.partial(reading.run_on_own_input, link), link, features
            )
            store.append(features)
        tail = [
            step for step in (block.conv_concat, block.attn, block.drop_path) if step is not None
        ]
        run = ops.keep if mode == "fast" else ops.recompute
        output: Tensor = run(
            functools.partial(reading.run_on_own_input, tail), tail, store.finish()
        )
        return output + x if block.residual else output

    def explain(self, module: Any, mode: Mode) -> tuple[Path, str]:
        return "replay", ""


class WholeBlock(Rule):
    """Any module: keep its inputs, and run it again in backward."""

    kind = "block"

    def run(self, module: Any, mode: Mode, /, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        # The function lives until backward, so it must not hold the tensors itself.
        others = {at: leaf for at, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)}
        count = len(leaves)

        def function(*inputs: Tensor) -> Any:
            given = iter(inputs)
            filled = [others[at] if at in others else next(given) for at in range(count)]
            positional, named = tree_unflatten(filled, structure)
            return run_original(module, *positional, **named)

        return reading.replay(function, [module], *tensors)

    def explain(self, module: Any, mode: Mode) -> tuple[Path, str]:
        return "replay", ""


class CustomForward(Rule):
    kind = "block"

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.forward = forward

    def run(self, module: Any, mode: Mode, /, *args: Any, **kwargs: Any) -> Any:
        return self.forward(module, mode, *args, **kwargs)

    def explain(self, module: Any, mode: Mode) -> tuple[Path, str]:
        return "replay", f"through `{getattr(self.forward, '__name__', 'its rule')}`"


def _on_list(layer: nn.Module, *features: Tensor) -> Any:
    return layer(list(features))


def _on_concatenation(steps: Steps, *features: Tensor) -> Tensor:
    return reading.run_steps(steps, torch.cat(features, 1))


def _replay_dense(layers: Sequence[tuple[Callable[..., Tensor], Steps]], x: Tensor) -> Tensor:
    def forward(ops: SkipOps, mode: str) -> Tensor:
        widths = [guess_width(nn.ModuleList(modules)) for _, modules in layers]
        store = ops.store(1, [None, *widths], False, True)
        pieces = [store.append(x)]
        for function, modules in layers:
            pieces.append(store.append(ops.recompute(function, modules, *pieces)))
        return store.finish()  # type: ignore[no-any-return]

    return run_pass(forward, "lean")


RULES.update(
    {
        "torchvision.models.densenet._DenseBlock": ListBlock(),
        "torchvision.models.densenet._Transition": TransitionRule(),
        "timm.models.densenet.DenseBlock": ListBlock(),
        "timm.models.densenet.DenseTransition": TransitionRule(),
        "timm.models.vovnet.OsaBlock": OsaRule(),
        "monai.networks.nets.densenet._DenseBlock": MonaiBlock(),
        "monai.networks.nets.densenet._Transition": TransitionRule(),
        STEM: StemRule(),
    }
)
