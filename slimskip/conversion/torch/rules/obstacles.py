"""What keeps a run of modules off the fused path, or from sharing its input."""

from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from slimskip.backends.torch.internals import has_global_hooks
from slimskip.layers.torch import stock
from slimskip.layers.torch.stock import Steps, class_name, is_named, is_stock
from slimskip.layers.torch.user_layers import describe


def writes_input(steps: Steps) -> bool:
    """Whether the first step that does anything is set to work in place."""
    for step in steps:
        if getattr(step, "inplace", False):
            return True
        if not isinstance(step, (nn.Identity, *stock.DROPOUTS)):
            return False
    return False


def only_reads(module: Any) -> bool:
    """Whether `module` is known to leave its input as it is, and to return a new tensor."""
    while is_stock(module, nn.Sequential) and len(module):
        module = module[0]
    if is_named(module, "timm.layers.conv_bn_act.ConvNormAct"):
        module = module.conv
    if class_name(type(module)).startswith("timm.layers.norm_act."):
        return is_stock(module, type(module))
    passes_it_on = isinstance(module, nn.Identity | nn.Sequential)
    return not passes_it_on and not describe(module).may_write_input


def why_not_fused(owner: nn.Module, steps: Steps) -> str:
    """The first thing in `owner` that keeps `steps` off a hand-written pass."""
    if has_global_hooks():
        return "hooks are registered for all modules"
    if writes_input(steps):
        return "its first step works in place, and later steps see the changed input"
    for name, module in owner.named_modules():
        if parametrize.is_parametrized(module):
            return f"`{name}` is parametrised"
        if module is not owner and not is_stock(module, type(module)):
            return f"`{name}` has a hook or a patched forward"
    listed = ", ".join(type(step).__name__ for step in steps)
    return f"no hand-written pass for {listed or 'these layers'}"
