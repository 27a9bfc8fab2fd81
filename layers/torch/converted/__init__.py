"""A user's own torch module with another `forward`.

The module keeps its children, its attributes and so its state dict. Only its class changes, to a
subclass of the old one whose `forward` follows a rule.
"""

import functools
from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor, nn

from slimskip.backends.torch import guards
from slimskip.layers.checks import Mode
from slimskip.layers.conversion_findings import Path
from slimskip.layers.torch.converted.steps import class_name


class Rule(ABC):
    """How one kind of module runs lean. It looks at the module afresh on every call."""

    kind: str

    @abstractmethod
    def run(self, module: Any, mode: Mode, /, *args: Any, **kwargs: Any) -> Any:
        """What the module's own `forward` would return."""

    @abstractmethod
    def explain(self, module: Any, mode: Mode) -> tuple[Path, str]:
        """The path that `run` would take now, and why it takes no better one."""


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


# Keyed by class, or by the name of another library's class.
RULES: dict[type | str, Rule] = {}


class Converted:
    """Marks a converted module. Each subclass has one original class, rule and mode."""

    _slimskip_original: type[nn.Module]
    _slimskip_key: type | str
    _slimskip_rule: Rule
    _slimskip_mode: Mode

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The class is made on demand, so pickle cannot find it by its name.
        made_from = (self._slimskip_original, self._slimskip_key, self._slimskip_mode)
        return rebuild, made_from, self.__getstate__()


def rebuild(original: type[nn.Module], key: type | str, mode: Mode) -> Any:
    """An empty converted module. Pickles name this function, so it must stay as it is."""
    import slimskip.layers.torch.converted.blocks  # noqa: F401  (fills the table)

    if key not in RULES:
        raise RuntimeError(
            "This model was converted by a rule of its author's. Call "
            "`slimskip.conversion.register_rule` before loading it. "
            f"Received: a {original.__name__}"
        )
    return object.__new__(converted_class(original, key, mode))


def original_class(module: nn.Module) -> type[nn.Module]:
    return vars(type(module)).get("_slimskip_original", type(module))  # type: ignore[no-any-return]


def rule_key(cls: type) -> type | str | None:
    """The key of the rule for `cls`, or for the nearest of its bases that has one."""
    keys = (key for base in cls.__mro__ for key in (base, class_name(base)))
    return next((key for key in keys if key in RULES), None)


def overrides_forward(cls: type[nn.Module], key: type | str) -> bool:
    base: Any = next(base for base in cls.__mro__ if key in (base, class_name(base)))
    return cls.forward is not base.forward


def run_original(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return module._slimskip_original.forward(module, *args, **kwargs)


def converted_class(original: Any, key: type | str, mode: Mode) -> type:
    return _converted_class(original, key, RULES[key], mode)


@functools.cache
def _converted_class(original: type[nn.Module], key: type | str, rule: Rule, mode: Mode) -> type:
    # Export matches arguments against the signature, so keep the original's.
    @functools.wraps(original.forward, assigned=("__doc__",), updated=())
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if mode == "plain" or guards.exporting():
            return original.forward(self, *args, **kwargs)
        guards.refuse_transforms(f"A converted {rule.kind}")
        return rule.run(self, mode, *args, **kwargs)

    members = {
        "forward": forward,
        "_slimskip_original": original,
        "_slimskip_key": key,
        "_slimskip_rule": rule,
        "_slimskip_mode": mode,
    }
    return type(f"{mode.title()}{original.__name__.lstrip('_')}", (Converted, original), members)
