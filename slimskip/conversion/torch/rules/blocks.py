"""The rules for transitions, and for blocks that need no knowledge of their layers."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from slimskip.backends.torch.internals import has_global_hooks
from slimskip.conversion.findings import Path
from slimskip.conversion.torch.rules import obstacles
from slimskip.conversion.torch.rules.rule import OneTensorRule, Rule, run_planned
from slimskip.layers.checks import Mode
from slimskip.layers.dense_options import LayerModules, StageModules
from slimskip.layers.torch import fused, stages, stock


class TransitionRule(OneTensorRule):
    kind = "transition"

    def leaves_input_alone(self, module: Any) -> bool:
        return len(module) > 0 and obstacles.only_reads(module[0])

    def shrinkage(self, module: Any) -> int:
        stage = self._stage(module)
        return 1 << len(stage.convolution.kernel_size) if stage else 1

    def run_lean(self, module: Any, mode: Mode, x: Tensor) -> Any:
        stage = self._stage(module)
        fits = stage and stages.suits(stage.convolution, x) and min(x.shape[2:]) >= 2
        if stage and fits and stages.can_fuse([LayerModules((stage,))], x):
            return fused.fused_transition(x, stage)
        return run_planned(module, x)

    def explain(self, module: Any, mode: Mode) -> tuple[Path, str]:
        if self._stage(module) and not has_global_hooks():
            return "fused", ""
        return "planned", obstacles.why_not_fused(module, list(module))

    def _stage(self, module: Any) -> StageModules | None:
        steps = stock.children_of(module)
        return None if obstacles.writes_input(steps) else stages.as_transition(steps)


class PlannedBlock(Rule):
    """Any module. It follows a plan even if it is called on its own."""

    def __init__(self, kind: str = "block") -> None:
        self.kind = kind

    def run(self, module: Any, mode: Mode, /, *args: Any, **kwargs: Any) -> Any:
        return run_planned(module, *args, **kwargs)


class CustomForward(Rule):
    kind = "block"

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.forward = forward

    def run(self, module: Any, mode: Mode, /, *args: Any, **kwargs: Any) -> Any:
        return self.forward(module, mode, *args, **kwargs)

    def explain(self, module: Any, mode: Mode) -> tuple[Path, str]:
        return "replay", f"through `{getattr(self.forward, '__name__', 'its rule')}`"
