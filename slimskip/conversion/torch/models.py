"""Finding the blocks of a torch model, and giving their copies a lean `forward`."""

import itertools
import uuid
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.algorithms.planning.summary import Summary
from slimskip.backends.torch import internals
from slimskip.conversion.findings import BITWISE, LONGEST_STEM, PLAIN_MODE, Finding, Path
from slimskip.conversion.scope import Scope
from slimskip.conversion.torch import classes
from slimskip.conversion.torch.copying import copy_modules
from slimskip.conversion.torch.rules import blocks, dense, stem
from slimskip.conversion.torch.rules.bottlenecks import keep_cheap_bottlenecks
from slimskip.conversion.torch.rules.obstacles import only_reads
from slimskip.conversion.torch.rules.rule import Converted, is_replaced, rule_of
from slimskip.conversion.torch.rules.table import RULES, STEM, overrides_forward, rule_key
from slimskip.layers.torch.stock import NORMS, children_of, class_name

_WRAPPERS = {
    "torch.nn.parallel.distributed.DistributedDataParallel": "DistributedDataParallel",
    "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel": "FSDP",
    "torch.distributed.fsdp.FSDPModule": "`fully_shard`",
    "torch.distributed.fsdp._fully_shard._fully_shard.FSDPModule": "`fully_shard`",
}
# Containers that are no `Sequential`, yet call their children one after another.
_CALL_IN_ORDER = (
    "torchvision.models._utils.IntermediateLayerGetter",
    "timm.models._features.FeatureDictNet",
    "timm.models._features.FeatureListNet",
)
# Their `forward` calls `features` and a head, and does nothing else of any size.
_DENSENETS = (
    "torchvision.models.densenet.DenseNet",
    "timm.models.densenet.DenseNet",
    "monai.networks.nets.densenet.DenseNet",
)
_OURS = "it is one of slimskip's layers already"
_WHY_WHOLE = {
    "plain": PLAIN_MODE[1],
    "left": "it has no `forward` to plan, or changes its own class",
}
# Up to this many layers with weights outside the rules' blocks count as just a head.
_HEAD_LAYERS = 3
# The stock checkpointing, which updates batch-norm statistics twice.
_CHECKPOINT_FLAGS = {
    "torchvision.models.densenet._DenseLayer": "memory_efficient",
    "timm.models.densenet.DenseLayer": "grad_checkpointing",
    "timm.models.vovnet.OsaStage": "grad_checkpointing",
}


def register(
    block_type: type, forward: Callable[..., Any] | None, dense_layers: Callable[..., Any] | None
) -> None:
    if dense_layers is not None:
        RULES[block_type] = dense.DescribedBlock(dense_layers)
    else:
        RULES[block_type] = (
            blocks.PlannedBlock() if forward is None else blocks.CustomForward(forward)
        )


def is_converted(model: nn.Module) -> bool:
    return any(isinstance(module, Converted | classes.Planned) for module in model.modules())


def _has_rule(model: nn.Module) -> bool:
    return any(map(is_replaced, model.modules()))


def convert(model: nn.Module, goal: Goal) -> nn.Module:
    _refuse_wrappers(model)
    lean = copy_modules(model)
    modules = [each for each in lean.modules() if not isinstance(each, torch.jit.ScriptModule)]
    for module in lean.modules():
        classes.set_class(module, classes.original_class(module))
    for module in modules:
        key = rule_key(type(module))
        if key is not None and not goal.bitwise and not _obstacle(module, key):
            module.__class__ = classes.converted_class(type(module), key, goal)
    _stop_checkpointing(modules)
    for module in modules:
        if _holds_stem(module):
            module.__class__ = classes.converted_class(type(module), STEM, goal)
    _share_outputs(lean, modules)
    for module in modules:
        keep_cheap_bottlenecks(list(module.children()) if _calls_in_order(module) else [])
    _put_under_plans(internals.uncompiled_module(lean), goal)
    for module in filter(internals.is_compiled_wrapper, modules):
        module.__setstate__(vars(module))  # it wraps the call of the class that its module has now
    return lean


def _put_under_plans(model: nn.Module, goal: Goal) -> None:
    """Give a plan to the model, and to each module that another of its methods might call."""
    # Fused paths and skip layers know their parts by exact type, so those keep their class.
    taken = {
        id(part)
        for module in model.modules()
        if is_replaced(module) or _is_ours(module) or isinstance(module, torch.jit.ScriptModule)
        for part in module.modules()
    }
    free = [module for module in model.modules() if id(module) not in taken]
    weighted = [each for each in free if next(each.parameters(recurse=False), None) is not None]
    saves_by_rule = any(is_replaced(each) or _is_ours(each) for each in model.modules())
    warns = goal.max_bytes is not None or not saves_by_rule or len(weighted) > _HEAD_LAYERS
    if not warns and _is_fused_throughout(model):
        free.remove(model)  # a plan would add no saving, and double the host's time
    else:
        for module in _outermost_calls(model):
            classes.planned(module, goal, "model" if warns else "part")
    for module in free:
        if children_of(module) and _can_be_planned(module):
            classes.planned(module, goal, "part")
    name = uuid.uuid4().hex
    for module in list(model.modules())[1:]:
        if isinstance(module, classes.Planned):
            vars(module)[classes.PART_OF] = name


def _is_fused_throughout(model: nn.Module) -> bool:
    """A stock DenseNet whose features are a stem, fused blocks and a last norm."""
    base = _nearest_base(model, _DENSENETS)
    features = getattr(model, "features", None)
    if not base or _obstacle(model, base) or rule_of(features) is not RULES[STEM]:
        return False
    *parts, last = stem.StemRule().split(features)[1]
    return isinstance(last, NORMS) and all(
        (rule := rule_of(part)) and rule.explain(part, "lean")[0] == "fused" for part in parts
    )


def _outermost_calls(module: nn.Module) -> list[nn.Module]:
    """`module`, unless it is a container without a `forward`."""
    if _is_callable(module := internals.uncompiled_module(module)):
        return [module] if _keeps_its_class(module) else []
    return [
        found
        for child in module.children()
        if children_of(child) and not is_replaced(child) and not _is_ours(child)
        for found in _outermost_calls(child)
    ]


def _is_callable(module: nn.Module) -> bool:
    scripted = isinstance(module, torch.jit.ScriptModule)
    return scripted or type(module).forward is not nn.Module.forward or "forward" in vars(module)


def _keeps_its_class(module: nn.Module) -> bool:
    """Whether it can be given a subclass. Lazy and parametrised modules change their own class."""
    lazy = getattr(module, "cls_to_become", None)
    return not (lazy or parametrize.is_parametrized(module) or isinstance(module, classes.Planned))


def _can_be_planned(module: nn.Module) -> bool:
    internal = isinstance(module, parametrize.ParametrizationList | torch.fx.GraphModule)
    internal |= internals.is_compiled_wrapper(module)
    return _is_callable(module) and _keeps_its_class(module) and not internal


def _is_ours(module: nn.Module) -> bool:
    return type(module).__module__.startswith("slimskip.")


def plan_of(model: nn.Module) -> Summary | None:
    return Scope.latest_plan(x for module in model.modules() for x in classes.scopes_of(module))


def findings(model: nn.Module) -> Iterator[Finding]:
    """How the parts that have a rule would run now, and which parts miss their rule and why."""
    goals = [each._slimskip_goal for each in model.modules() if isinstance(each, classes.Planned)]
    rest: Path = "left" if not goals else "plain" if goals[0].mode == "plain" else "planned"
    bitwise = any(goal.bitwise for goal in goals)
    covered: set[int] = set()
    found = []
    for name, module in model.named_modules():
        inside = map(id, module.modules())
        name = name or type(module).__name__
        if isinstance(module, Converted):
            rule, mode = module._slimskip_rule, module._slimskip_mode
            how = PLAIN_MODE if mode == "plain" else rule.explain(module, mode)
            found.append(Finding(name, rule.kind, *how))
            if rule.runs_all_children:
                covered.update(inside)
        elif id(module) not in covered and _is_ours(module):
            found.append(Finding(name, type(module).__name__, "left", _OURS))
            covered.update(inside)
        elif id(module) not in covered and (missed := _why_no_rule(module, bitwise)):
            found.append(Finding(name, missed[0], rest, missed[1]))
            if missed[0] != "stem":
                covered.update(inside)
    yield from found
    if all(each.path == "left" for each in found) and not _is_ours(model):
        yield Finding(type(model).__name__, "model", rest, _WHY_WHOLE.get(rest, ""))


def _refuse_wrappers(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if base := _nearest_base(module, _WRAPPERS):
            raise TypeError(
                f"Convert the model first, and apply {_WRAPPERS[base]} to the result. Received: "
                f"{name or 'a model'} of type {type(module).__name__}"
            )


def _nearest_base(module: nn.Module, names: Container[str]) -> str | None:
    """The first of `names` among its class and that class's bases."""
    return next((name for name in map(class_name, type(module).__mro__) if name in names), None)


def _obstacle(module: nn.Module, key: type | str) -> str | None:
    if "forward" in vars(module):
        return "its `forward` is patched"
    if parametrize.is_parametrized(module):
        return "it is parametrised, and so changes its own class"
    runs_own_forward = key in RULES and RULES[key].runs_own_forward
    if overrides_forward(type(module), key) and not runs_own_forward:
        return f"{type(module).__name__} overrides `forward`; give it a rule of its own"
    if isinstance(module, Converted):
        return "its class is derived from a converted one"
    return None


def _stop_checkpointing(modules: list[nn.Module]) -> None:
    """Turn off stock checkpointing in and round converted blocks. Elsewhere it still helps."""
    inside = {id(part) for block in modules if rule_of(block) for part in block.modules()}
    for module in modules:
        flag = _CHECKPOINT_FLAGS.get(class_name(classes.original_class(module)))
        if flag and (id(module) in inside or _has_rule(module)):
            setattr(module, flag, False)


def _why_no_rule(module: nn.Module, bitwise: bool) -> tuple[str, str] | None:
    if isinstance(module, torch.jit.ScriptModule):
        return "module", "it is TorchScript"
    plain = classes.twin(module)
    classes.set_class(plain, cls := classes.original_class(module))
    if (key := rule_key(cls)) is not None:
        reason = BITWISE if bitwise else _obstacle(plain, key)
        return RULES[key].kind, reason or "it was added after the conversion"
    if not _is_sequential(plain) and _stem_of(plain):
        return "stem", f"{cls.__name__} calls the stem's layers itself; a `Sequential` is needed"
    if _is_sequential(plain) and len(_stem_of(plain)) > LONGEST_STEM:
        return "stem", f"it has more than {LONGEST_STEM} convolutions"
    return None


def _is_sequential(module: nn.Module) -> bool:
    """Whether it is a `Sequential` with the stock `forward`."""
    return type(module).forward is nn.Sequential.forward and "forward" not in vars(module)


def _calls_in_order(module: nn.Module) -> bool:
    cls = classes.original_class(module)
    in_order = cls.forward is nn.Sequential.forward or class_name(cls) in _CALL_IN_ORDER
    return in_order and "forward" not in vars(module)


def _stem_of(parent: nn.Module) -> list[list[Any]]:
    """The segments before the parent's first dense block, if any of them is worth recomputing."""
    children = children_of(parent)
    before = list(itertools.takewhile(lambda child: not _has_rule(child), children))
    rule = rule_of(children[len(before)]) if len(before) < len(children) else None
    if rule is None or not rule.ends_stem:
        return []
    return list(filter(stem.holds_activations, stem.segments(before)))


def _holds_stem(module: nn.Module) -> bool:
    return _is_sequential(module) and 0 < len(_stem_of(module)) <= LONGEST_STEM


def _share_outputs(model: nn.Module, modules: list[nn.Module]) -> None:
    """Spare a block the copy of its output, if every reader of it is known to leave it alone."""
    shares = {id(model): False}
    for parent in modules:
        children = children_of(parent)
        for child, reader in itertools.zip_longest(children, children[1:]):
            safe = _calls_in_order(parent) and _leaves_input_alone(reader)
            shares[id(child)] = safe and shares.get(id(child), True)
    for module in modules:
        if (rule := rule_of(module)) and rule.saves_output:
            setattr(module, dense.SHARES_OUTPUT, shares[id(module)])


def _leaves_input_alone(reader: Any) -> bool:
    rule = rule_of(reader)
    return rule.leaves_input_alone(reader) if rule else reader is not None and only_reads(reader)
