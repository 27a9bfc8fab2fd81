"""torch's private names. Each has a fallback, or raises `MissingInternal` where it is needed."""

import contextlib

import torch
from torch import nn

from slimskip.backends.frameworks import version_of
from slimskip.backends.private import Attribute, Internal, MissingInternal

# A module's own tables. Unlike `children()` and the rest, they keep repeats and can be written to.
children, parameters, buffers = map(Attribute, ("_modules", "_parameters", "_buffers"))
forward_pre_hooks, forward_hooks = map(Attribute, ("_forward_pre_hooks", "_forward_hooks"))
global_forward_pre_hooks = Attribute("_global_forward_pre_hooks")
global_forward_hooks = Attribute("_global_forward_hooks")
_GLOBAL_HOOKS = [global_forward_pre_hooks, global_forward_hooks]
_GLOBAL_HOOKS += map(Attribute, ("_global_backward_pre_hooks", "_global_backward_hooks"))
call_module, compiled_call = Attribute("_call_impl"), Attribute("_compiled_call_impl")
caches_parametrisations = Attribute("_cache_enabled")

version, base, use_count, handle = map(Attribute, ("_version", "_base", "_use_count", "_cdata"))
storage_use_count = Internal("torch:_C._storage_Use_Count")
saved_tensor_hooks = Internal("torch:_C._autograd._top_saved_tensors_default_hooks")
untracked_views = Internal("torch:_C._AutoDispatchBelowADInplaceOrView", contextlib.nullcontext)
foreach_add_, foreach_lerp_ = Internal("torch:_foreach_add_"), Internal("torch:_foreach_lerp_")
foreach_mul = Internal("torch:_foreach_mul")
raw_stream = Internal(
    "torch:_C._cuda_getCurrentRawStream", lambda card: torch.cuda.current_stream(card).cuda_stream
)

_TREE = "torch.utils._pytree:"
tree_flatten, tree_unflatten = Internal(_TREE + "tree_flatten"), Internal(_TREE + "tree_unflatten")
tree_leaves, tree_map_only = Internal(_TREE + "tree_leaves"), Internal(_TREE + "tree_map_only")
tree_paths, path_name = Internal(_TREE + "tree_flatten_with_path"), Internal(_TREE + "keystr")

under_transform = Internal("torch:_C._are_functorch_transforms_active")
is_transformed = Internal("torch:_C._functorch.is_functorch_wrapped_tensor")
under_fx = Internal("torch.fx._symbolic_trace:is_fx_symbolic_tracing")
forward_mode_level = Attribute("_current_level")

is_profiling = Internal("torch:_C._autograd._profiler_enabled")
# Unlike `record_function` this is no op, so a dispatch mode or a tracer never sees it.
profiler_scope = Internal("torch:_C._profiler._RecordFunctionFast", torch.profiler.record_function)

COMPILER, FAKE_TENSORS = "torch._dynamo", "torch._subclasses.fake_tensor"
fake_tensor, fake_mode = (Internal(f"{FAKE_TENSORS}:FakeTensor{end}") for end in ("", "Mode"))
patch_fake_config = Internal("torch._functorch.config:patch")
dispatch_mode = Internal("torch.utils._python_dispatch:TorchDispatchMode")
without_dispatch_modes = Internal("torch.utils._python_dispatch:_disable_current_modes")
schema, can_decompose = Attribute("_schema"), Attribute("_can_decompose")

# There `is_exporting()` is true under `torch.compile` too, which would lose the saving.
_COMPILES_AS_EXPORT = version_of(torch) < (2, 11)


def under_export() -> bool:
    flags = torch.compiler
    return flags._is_exporting_flag if _COMPILES_AS_EXPORT else flags.is_exporting()


def has_hooks(module: nn.Module) -> bool:
    try:  # read directly, since every step asks this of every module
        forward = module._forward_hooks or module._forward_pre_hooks
        return bool(forward or module._backward_hooks or module._backward_pre_hooks)
    except AttributeError as error:
        raise MissingInternal(error.name) from None


def has_global_hooks() -> bool:
    """Whether hooks are registered for all modules, so that every child must really be called."""
    return any(table(nn.modules.module) for table in _GLOBAL_HOOKS)
