"""The rules for transitions, VoVNet's blocks and whole modules."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from slimskip.backends.protocols.skips import SkipOps
from slimskip.backends.torch.decoder.ops import flatten
from slimskip.backends.torch.internals import has_global_hooks
from slimskip.backends.torch.skips.ops import run_pass
from slimskip.conversion.findings import Path
from slimskip.conversion.torch.rules import replaying
from slimskip.conversion.torch.rules.rule import OneTensorRule, Rule, run_original
from slimskip.layers.checks import Mode
from slimskip.layers.dense_options import LayerModules
from slimskip.layers.torch import fused, stages, stock
from slimskip.layers.torch.user_layers import guess_width


class TransitionRule(OneTensorRule):
    kind = "transition"

    def must_stay_plain(self, module: Any) -> bool:
        return not len(module) or replaying.writes_input(list(module))

    def leaves_input_alone(self, module: Any) -> bool:
        return not replaying.writes_input(list(module))

    def shrinkage(self, module: Any) -> int:
        stage = stages.as_transition(list(module))
        return 1 << len(stage.convolution.kernel_size) if stage else 1

    def run_lean(self, module: Any, mode: Mode, x: Tensor) -> Tensor:
        steps = stock.children_of(module)
        stage = stages.as_transition(steps)
        fits = stage and stages.suits(stage.convolution, x) and min(x.shape[2:]) >= 2
        if stage and fits and stages.can_fuse([LayerModules((stage,))], x):
            return fused.fused_transition(x, stage)
        return replaying.replay_steps(steps, x)

    def explain(self, module: Any, mode: Mode) -> tuple[Path, str]:
        if self.must_stay_plain(module):
            return "left", replaying.IN_PLACE
        if stages.as_transition(list(module)) and not has_global_hooks():
            return "fused", ""
        return "replay", replaying.why_not_fused(module, list(module))


class OsaRule(OneTensorRule):
    """timm's VoVNet block: a chain of convolutions, one concatenation, and a projection."""

    kind = "chain block"

    def run_lean(self, module: Any, mode: Mode, x: Tensor) -> Tensor:
        chain = "timm.models.vovnet.SequentialAppendList"
        if not stock.is_named(module.conv_mid, chain) or has_global_hooks():
            return WholeBlock().run(module, mode, x)  # type: ignore[no-any-return]
        return run_pass(functools.partial(self._run, module, x), mode)

    def _run(self, block: Any, x: Tensor, ops: SkipOps, mode: str) -> Tensor:
        links = [[link] for link in block.conv_mid]
        if block.conv_reduction is not None:
            links[0].insert(0, block.conv_reduction)
        collector = ops.collector(
            1, [None, *(guess_width(link[-1]) for link in links)], False, True
        )
        collector.append(x)
        features = x
        for link in links:
            features = ops.recompute(
                functools.partial(replaying.run_on_own_input, link), link, features
            )
            collector.append(features)
        tail = [
            step for step in (block.conv_concat, block.attn, block.drop_path) if step is not None
        ]
        run = ops.keep if mode == "fast" else ops.recompute
        output: Tensor = run(
            functools.partial(replaying.run_on_own_input, tail), tail, collector.finish()
        )
        return output + x if block.residual else output


class WholeBlock(Rule):
    """Any module: keep its inputs, and run it again in backward."""

    kind = "block"

    def run(self, module: Any, mode: Mode, /, *args: Any, **kwargs: Any) -> Any:
        tensors, rebuild = flatten((args, kwargs))

        def function(*inputs: Tensor) -> Any:
            positional, named = rebuild(inputs)
            return run_original(module, *positional, **named)

        return replaying.replay(function, [module], *tensors)


class CustomForward(Rule):
    kind = "block"

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.forward = forward

    def run(self, module: Any, mode: Mode, /, *args: Any, **kwargs: Any) -> Any:
        return self.forward(module, mode, *args, **kwargs)

    def explain(self, module: Any, mode: Mode) -> tuple[Path, str]:
        return "replay", f"through `{getattr(self.forward, '__name__', 'its rule')}`"
