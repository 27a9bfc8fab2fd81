"""What a conversion rule is, and the mark of a module that follows one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import Tensor

from slimskip.conversion.findings import Path
from slimskip.layers.checks import Mode
from slimskip.layers.dense_options import LayerModules


class Rule(ABC):
    """How one kind of module runs lean. It looks at the module afresh on every call."""

    kind: str
    runs_all_children = True  # so a report need not look inside
    # It only watches the module's `forward`, so a subclass may have its own, and a plan is needed.
    runs_own_forward = False
    ends_stem = False  # the convolutions before it form a stem, which is worth recomputing
    saves_output = False  # backward reads it, so a module that might change it gets a copy

    @abstractmethod
    def run(self, module: Any, mode: Mode, /, *args: Any, **kwargs: Any) -> Any:
        """What the module's own `forward` would return."""

    def explain(self, module: Any, mode: Mode) -> tuple[Path, str]:
        """The path that `run` would take now, and why it takes no better one."""
        return "planned", ""

    def leaves_input_alone(self, module: Any) -> bool:
        return False

    def fused_layers(self, module: Any) -> list[LayerModules]:
        """Its dense layers, if the fused passes compute them all."""
        return []

    def shrinkage(self, module: Any) -> int:
        """How many times fewer positions its output has than its input, if that is known."""
        return 1


class OneTensorRule(Rule):
    """For a module that takes one batch. Other calls go to the module's own `forward`."""

    def run(self, module: Any, mode: Mode, /, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        if len(given) != 1 or not isinstance(given[0], Tensor) or given[0].ndim < 2:
            return run_original(module, *args, **kwargs)
        if given[0].is_meta or given[0].numel() == 0:
            return run_original(module, *args, **kwargs)
        return self.run_lean(module, mode, given[0])

    def run_lean(self, module: Any, mode: Mode, x: Tensor) -> Any:
        raise NotImplementedError


class Converted:
    """Marks a converted module. Each subclass has one original class, rule and mode."""

    _slimskip_original: Any
    _slimskip_rule: Rule
    _slimskip_mode: Mode
    _slimskip_planned_forward: Callable[..., Any]


def rule_of(module: Any) -> Rule | None:
    return module._slimskip_rule if isinstance(module, Converted) else None


def is_replaced(module: Any) -> bool:
    """Whether a rule runs in place of its `forward`."""
    return (rule := rule_of(module)) is not None and not rule.runs_own_forward


def run_original(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return module._slimskip_original.forward(module, *args, **kwargs)


def run_planned(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The module's own `forward` under a plan, for when nothing better applies."""
    return module._slimskip_planned_forward(*args, **kwargs)
