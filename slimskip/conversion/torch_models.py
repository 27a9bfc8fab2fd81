"""Finding the blocks of a torch model, and giving their copies a lean `forward`."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from slimskip.conversion.torch_bottlenecks import keep_cheap_bottlenecks
from slimskip.conversion.torch_copy import copy_modules
from slimskip.layers.checks import Mode
from slimskip.layers.conversion_findings import LONGEST_STEM, PLAIN_MODE, Finding
from slimskip.layers.torch import converted
from slimskip.layers.torch.converted import blocks, dense, stem
from slimskip.layers.torch.converted.replaying import only_reads
from slimskip.layers.torch.converted.rule import Converted, rule_of
from slimskip.layers.torch.converted.table import RULES, STEM, overrides_forward, rule_key
from slimskip.layers.torch.stock import children_of, class_name

EXPECTED = (
    "`convert` knows the DenseNets of torchvision, timm and MONAI, and timm's VoVNet. For a block "
    "of your own, call `slimskip.conversion.register_rule`."
)

_WRAPPERS = {
    "torch._dynamo.eval_frame.OptimizedModule": "`torch.compile`",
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
# The stock checkpointing, which updates batch-norm statistics twice.
_CHECKPOINT_FLAGS = {
    "torchvision.models.densenet._DenseLayer": "memory_efficient",
    "timm.models.densenet.DenseLayer": "grad_checkpointing",
    "timm.models.vovnet.OsaStage": "grad_checkpointing",
}
_CONCATENATIONS = {"cat", "concat", "concatenate"}


def register(
    block_type: type, forward: Callable[..., Any] | None, dense_layers: Callable[..., Any] | None
) -> None:
    if dense_layers is not None:
        RULES[block_type] = dense.DescribedBlock(dense_layers)
    else:
        RULES[block_type] = (
            blocks.WholeBlock() if forward is None else blocks.CustomForward(forward)
        )


def is_converted(model: nn.Module) -> bool:
    return any(isinstance(module, Converted) for module in model.modules())


def convert(model: nn.Module, mode: Mode) -> nn.Module:
    _refuse_wrappers(model)
    lean = copy_modules(model)
    modules = [each for each in lean.modules() if not isinstance(each, torch.jit.ScriptModule)]
    for module in modules:
        module.__class__ = converted.original_class(module)
        key = rule_key(type(module))
        if key is not None and not _obstacle(module, key):
            module.__class__ = converted.converted_class(type(module), key, mode)
    _stop_checkpointing(modules)
    for module in modules:
        if _holds_stem(module):
            module.__class__ = converted.converted_class(type(module), STEM, mode)
        first = getattr(module, "stem", None) if _is_vovnet(module) else None
        if isinstance(first, nn.Module) and _is_sequential(first):
            first.__class__ = converted.converted_class(type(first), STEM, mode)
    _share_outputs(lean, modules)
    for module in modules:
        keep_cheap_bottlenecks(list(module.children()) if _calls_in_order(module) else [])
    return lean


def findings(model: nn.Module) -> Iterator[Finding]:
    """How a converted model would run now, and what in it concatenates but is left."""
    covered: set[int] = set()
    for name, module in model.named_modules():
        inside = map(id, module.modules())
        name = name or converted.original_class(module).__name__
        if isinstance(module, Converted):
            rule, mode = module._slimskip_rule, module._slimskip_mode
            how = PLAIN_MODE if mode == "plain" else rule.explain(module, mode)
            yield Finding(name, rule.kind, *how)
            if rule.runs_all_children:
                covered.update(inside)
        elif id(module) not in covered and (left := _why_left(module)):
            yield Finding(name, left[0], "left", left[1])
            if left[0] != "stem":
                covered.update(inside)


def _refuse_wrappers(model: nn.Module) -> None:
    for name, module in model.named_modules():
        for base in type(module).__mro__:
            if wrapper := _WRAPPERS.get(class_name(base)):
                raise TypeError(
                    f"Convert the model first, and apply {wrapper} to the result. Received: "
                    f"{name or 'a model'} of type {type(module).__name__}"
                )


def _obstacle(module: nn.Module, key: type | str) -> str | None:
    if "forward" in vars(module):
        return "its `forward` is patched"
    if overrides_forward(type(module), key):
        return f"{type(module).__name__} overrides `forward`; give it a rule of its own"
    if isinstance(module, Converted):
        return "its class is derived from a converted one"
    return None


def _stop_checkpointing(modules: list[nn.Module]) -> None:
    """Only in or round a converted block. Where none takes its place, it still saves memory."""
    inside = {id(part) for block in modules if rule_of(block) for part in block.modules()}
    for module in modules:
        flag = _CHECKPOINT_FLAGS.get(class_name(converted.original_class(module)))
        if flag and (id(module) in inside or is_converted(module)):
            setattr(module, flag, False)


def _why_left(module: nn.Module) -> tuple[str, str] | None:
    cls = type(module)
    if isinstance(module, torch.jit.ScriptModule):
        return "module", "it is TorchScript"
    if cls.__module__.startswith("slimskip."):
        return cls.__name__, "it is one of slimskip's layers already"
    if (key := rule_key(cls)) is not None:
        return RULES[key].kind, _obstacle(module, key) or "it was added after the conversion"
    if not _is_sequential(module) and _stem_of(module):
        return "stem", f"{cls.__name__} calls the stem's layers itself; a `Sequential` is needed"
    if _is_sequential(module) and len(_stem_of(module)) > LONGEST_STEM:
        return "stem", f"it has more than {LONGEST_STEM} convolutions"
    names = getattr(getattr(cls.forward, "__code__", None), "co_names", ())
    concatenates = (
        _CONCATENATIONS.intersection(names) and next(module.parameters(), None) is not None
    )
    if concatenates and not is_converted(module):
        return "module", f"{cls.__name__} concatenates, but has no rule; see `register_rule`"
    return None


def _is_sequential(module: nn.Module) -> bool:
    """Whether it is a `Sequential` with the stock `forward`."""
    return type(module).forward is nn.Sequential.forward and "forward" not in vars(module)


def _calls_in_order(module: nn.Module) -> bool:
    cls = converted.original_class(module)
    in_order = cls.forward is nn.Sequential.forward or class_name(cls) in _CALL_IN_ORDER
    return in_order and "forward" not in vars(module)


def _is_vovnet(module: Any) -> bool:
    return any(class_name(base) == "timm.models.vovnet.VovNet" for base in type(module).__mro__)


def _stem_of(parent: nn.Module) -> list[list[Any]]:
    """The segments before the parent's first dense block, if any of them is worth recomputing."""
    children = children_of(parent)
    before = list(itertools.takewhile(lambda child: not is_converted(child), children))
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
