"""A user's own torch module with another `forward`.

The module keeps its children, its attributes and so its state dict. Only its class changes, to a
subclass of the old one whose `forward` follows a rule.
"""

import functools
from typing import Any

from torch import nn

from slimskip.backends.torch import guards
from slimskip.layers.checks import Mode
from slimskip.layers.torch.converted.rule import Converted, Rule
from slimskip.layers.torch.converted.table import RULES


def rebuild(original: type[nn.Module], key: type | str, mode: Mode) -> Any:
    """An empty converted module. Pickles name this function, so it must stay as it is."""
    if key not in RULES:
        raise RuntimeError(
            "This model was converted by a rule of its author's. Call "
            "`slimskip.conversion.register_rule` before loading it. "
            f"Received: a {original.__name__}"
        )
    return object.__new__(converted_class(original, key, mode))


def original_class(module: nn.Module) -> type[nn.Module]:
    return vars(type(module)).get("_slimskip_original", type(module))  # type: ignore[no-any-return]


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

    def reduce(self: Any, protocol: Any) -> tuple[Any, ...]:
        # The class is made on demand, so pickle cannot find it by its name.
        return rebuild, (original, key, mode), self.__getstate__()

    members = {
        "__reduce_ex__": reduce,
        "forward": forward,
        "_slimskip_original": original,
        "_slimskip_rule": rule,
        "_slimskip_mode": mode,
    }
    return type(f"{mode.title()}{original.__name__.lstrip('_')}", (Converted, original), members)
