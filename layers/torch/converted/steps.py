"""Reading a run of somebody else's modules, called "steps", without running it.

Classes of other libraries are known by name, so none of those libraries is imported.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from slimskip.backends.torch.guards import has_global_hooks, is_stock
from slimskip.backends.torch.skips.ops import run_pass
from slimskip.layers.torch import fused
from slimskip.layers.torch.user_layers import describe

Steps = Sequence[Any]

IN_PLACE = "its first step works in place, and later steps see the changed input"

_TIMM_NORM_ACT = "timm.layers.norm_act.BatchNormAct2d"


class FunctionalDropout:
    """`F.dropout`, where a layer calls it in place of a module."""

    def __init__(self, p: float, training: bool) -> None:
        self.p, self.training = p, training

    def __call__(self, x: Tensor) -> Tensor:
        return nn.functional.dropout(x, self.p, self.training)


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def is_named(module: Any, *names: str) -> bool:
    """`is_stock`, for classes that are known by name."""
    return class_name(type(module)) in names and is_stock(module, type(module))


def steps_of(module: nn.Module) -> list[Any]:
    """The modules that run, in order, with nested `Sequential`s opened."""
    if is_stock(module, nn.Sequential):
        return [step for child in module._modules.values() for step in steps_of(child)]  # type: ignore[arg-type]
    return [module]


def split_norm_act(steps: Steps) -> tuple[Any, Any, Steps]:
    """The norm and the activation that `steps` start with, and the rest. timm has both in one."""
    if len(steps) > 1 and type(steps[0]) in fused.NORMS:
        return steps[0], steps[1], steps[2:]
    if steps and is_named(steps[0], _TIMM_NORM_ACT) and is_stock(steps[0].drop, nn.Identity):
        return steps[0], steps[0].act, steps[1:]
    if steps and fused.slope_of(steps[0]) is not None:
        return None, steps[0], steps[1:]
    norm, activation = [*steps[:2], None, None][:2]
    return norm, activation, steps[2:]


def is_batch_norm(norm: Any) -> bool:
    if is_stock(norm, *fused.NORMS):
        return True
    return is_named(norm, _TIMM_NORM_ACT) and is_stock(norm.drop, nn.Identity)


def _take_stage(steps: Steps) -> tuple[fused.StageModules | None, Steps]:
    norm, activation, rest = split_norm_act(steps)
    slope = fused.slope_of(activation)
    if slope is None or not rest or not fused.is_same_convolution(rest[0]):
        return None, steps
    if norm is None or is_stock(norm, nn.Identity):
        return fused.StageModules(None, slope, rest[0]), rest[1:]
    if is_batch_norm(norm) and norm.num_features == fused.inputs_of(rest[0]):
        return fused.StageModules(norm, slope, rest[0]), rest[1:]
    return None, steps


def as_layer(steps: Steps) -> fused.LayerModules | None:
    """One or two stages and perhaps a dropout, if the fused passes compute exactly those."""
    first, rest = _take_stage(steps)
    if first is None:
        return None
    second, rest = _take_stage(rest)
    stages = (first,) if second is None else (first, second)
    if not rest:
        return fused.LayerModules(stages)
    drops = isinstance(rest[0], FunctionalDropout) or is_stock(rest[0], *fused.DROPOUTS)
    return fused.LayerModules(stages, rest[0]) if drops and len(rest) == 1 else None


def as_transition(steps: Steps) -> fused.StageModules | None:
    stage, rest = _take_stage(steps)
    if stage is None or len(rest) != 1 or max(stage.convolution.kernel_size) > 1:
        return None
    same_rank = rank_of(rest[0]) == len(stage.convolution.kernel_size)
    return stage if same_rank and fused.is_halving_pool(rest[0]) else None


def rank_of(module: Any) -> int | None:
    """The 2 of `MaxPool2d`. One of a higher rank takes a batch for a sample, and mixes channels."""
    return {"1d": 1, "2d": 2, "3d": 3}.get(type(module).__name__[-2:])


def suits(convolution: Any, x: Tensor) -> bool:
    """Whether `convolution` takes `x` as a batch. If not, the modules raise their own error."""
    kernel = convolution.weight
    return bool(
        x.ndim == kernel.ndim
        and x.shape[1] == kernel.shape[1]
        and x.device == kernel.device
        and x.is_floating_point()
        and fused.compute_dtype(x) == fused.compute_dtype(kernel)
    )


def writes_input(steps: Steps) -> bool:
    """Whether the first step that does anything is set to work in place."""
    for step in steps:
        if getattr(step, "inplace", False):
            return True
        if not isinstance(step, (nn.Identity, *fused.DROPOUTS)):
            return False
    return False


def run_steps(steps: Steps, x: Tensor) -> Tensor:
    for step in steps:
        x = step(x)
    return x


def replay(function: Callable[..., Any], modules: Steps, *inputs: Tensor) -> Any:
    """`function(*inputs)`, keeping only `inputs` for backward."""
    return run_pass(lambda ops, _: ops.recompute(function, modules, *inputs), "lean")


def replay_steps(steps: Steps, x: Tensor) -> Tensor:
    result: Tensor = replay(partial(run_on_own_input, steps), steps, x)
    return result


def run_on_own_input(steps: Steps, x: Tensor) -> Tensor:
    """`run_steps`, on a copy of `x` unless the first step is known to leave it alone."""
    return run_steps(steps, x if only_reads(steps[0]) or not torch.is_grad_enabled() else x.clone())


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
    for name, module in owner.named_modules():
        if parametrize.is_parametrized(module):
            return f"`{name}` is parametrised"
        if module is not owner and not is_stock(module, type(module)):
            return f"`{name}` has a hook or a patched forward"
    listed = ", ".join(type(step).__name__ for step in steps)
    return f"no hand-written pass for {listed or 'these layers'}"
