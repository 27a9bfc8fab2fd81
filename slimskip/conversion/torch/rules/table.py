"""Which rule converts which class."""

from typing import Any

from torch import nn

from slimskip.conversion.torch.rules.blocks import PlannedBlock, TransitionRule
from slimskip.conversion.torch.rules.dense import ListBlock, MonaiBlock
from slimskip.conversion.torch.rules.recurrent import RecurrentRule
from slimskip.conversion.torch.rules.rule import Rule
from slimskip.conversion.torch.rules.stem import StemRule
from slimskip.layers.torch.stock import class_name

STEM = "stem"
# Keyed by class, or by the name of another library's class. Pickles hold these keys.
RULES: dict[type | str, Rule] = {
    "torchvision.models.densenet._DenseBlock": ListBlock(),
    "torchvision.models.densenet._Transition": TransitionRule(),
    "timm.models.densenet.DenseBlock": ListBlock(),
    "timm.models.densenet.DenseTransition": TransitionRule(),
    "timm.models.vovnet.OsaBlock": PlannedBlock("chain block"),
    "monai.networks.nets.densenet._DenseBlock": MonaiBlock(),
    "monai.networks.nets.densenet._Transition": TransitionRule(),
    **dict.fromkeys((nn.LSTM, nn.GRU, nn.RNN), RecurrentRule()),
    STEM: StemRule(),
}


def rule_key(cls: type) -> type | str | None:
    """The key of the rule for `cls`, or for the nearest of its bases that has one."""
    keys = (key for base in cls.__mro__ for key in (base, class_name(base)))
    return next((key for key in keys if key in RULES), None)


def overrides_forward(cls: type[nn.Module], key: type | str) -> bool:
    base: Any = next(base for base in cls.__mro__ if key in (base, class_name(base)))
    return cls.forward is not base.forward
