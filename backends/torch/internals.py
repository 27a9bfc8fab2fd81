"""torch's private names. Each has a fallback, or raises `MissingInternal` where it is needed."""

import contextlib
import ctypes
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from slimskip.backends import frameworks
from slimskip.backends.private import Attribute, Internal, MissingInternal

_Callable = TypeVar("_Callable", bound=Callable[..., Any])

# A module's own tables. Unlike `children()` and the rest, they keep repeats and can be written to.
children, parameters, buffers = map(Attribute, ("_modules", "_parameters", "_buffers"))
forward_hooks, forward_pre_hooks = Attribute("_forward_hooks"), Attribute("_forward_pre_hooks")
parametrize_cache_depth = Attribute("_cache_enabled")
_GLOBAL_HOOKS = [
    Attribute(f"_global_{kind}_hooks")
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
]
call_module, compiled_call = Attribute("_call_impl"), Attribute("_compiled_call_impl")
wrapped_module = Attribute("_orig_mod")
IS_REPLICA = "_is_replica"

base, use_count, handle = map(Attribute, ("_base", "_use_count", "_cdata"))
address_of = Internal("torch:_C.TensorBase.data_ptr")  # which no recording takes for a write
is_lazy_zero = Internal("torch:_C.TensorBase._is_zerotensor")  # it has a storage and no memory
lazy_clone, is_copy_on_write = Internal("torch:_lazy_clone"), Internal("torch:_C._is_cow_tensor")
take_ownership = Attribute("_fix_weakref")  # for a storage that a weak reference gave
storage_use_count = Internal("torch:_C._storage_Use_Count")
saved_tensor_hooks = Internal("torch:_C._autograd._top_saved_tensors_default_hooks")
untracked_views = Internal("torch:_C._AutoDispatchBelowADInplaceOrView", contextlib.nullcontext)
below_autograd = Internal("torch:_C._AutoDispatchBelowADInplaceOrView")
foreach_add_, foreach_lerp_ = Internal("torch:_foreach_add_"), Internal("torch:_foreach_lerp_")
flatten_together = Internal("torch:_C._nn.flatten_dense_tensors")
foreach_mul = Internal("torch:_foreach_mul")
onednn_linear = Internal("torch:ops.mkldnn._linear_pointwise.default")
onednn_takes_bfloat16 = Internal("torch:ops.mkldnn._is_mkldnn_bf16_supported", lambda: True)
onednn_takes_float16 = Internal("torch:ops.mkldnn._is_mkldnn_fp16_supported", lambda: True)
cpu_has_bfloat16 = Internal("torch:cpu._is_avx512_bf16_supported", lambda: False)
raw_stream = Internal(
    "torch:_C._cuda_getCurrentRawStream", lambda card: torch.cuda.current_stream(card).cuda_stream
)

_TREE = "torch.utils._pytree:"
tree_flatten, tree_unflatten = Internal(_TREE + "tree_flatten"), Internal(_TREE + "tree_unflatten")
tree_leaves, tree_map_only = Internal(_TREE + "tree_leaves"), Internal(_TREE + "tree_map_only")

under_transform = Internal("torch:_C._are_functorch_transforms_active")
is_transformed = Internal("torch:_C._functorch.is_functorch_wrapped_tensor")
is_batched = Internal("torch:_C._functorch.is_legacy_batchedtensor")  # as by `is_grads_batched`
keeps_graph = Internal("torch._C._autograd:_get_current_graph_task_keep_graph", lambda: True)
under_fx = Internal("torch.fx._symbolic_trace:is_fx_symbolic_tracing")
forward_mode_level = Attribute("_current_level")

is_profiling = Internal("torch:_C._autograd._profiler_enabled")
# Unlike `record_function` this is no op, so a dispatch mode or a tracer never sees it.
profiler_scope = Internal("torch:_C._profiler._RecordFunctionFast", torch.profiler.record_function)
# The older profiler belongs to one thread, so it can run beside any other.
_start_profiler = Internal("torch.autograd:_enable_profiler_legacy")
_stop_profiler = Internal("torch.autograd:_disable_profiler_legacy")
_profiler_config = Internal("torch:_C._profiler.ProfilerConfig")
_profiler_state = Internal("torch:_C._profiler.ProfilerState")
_profiler_options = Internal("torch:_C._profiler._ExperimentalConfig")

COMPILER, FAKE_TENSORS = "torch._dynamo", "torch._subclasses.fake_tensor"
_fake_tensor, _fake_mode = (Internal(f"{FAKE_TENSORS}:FakeTensor{end}") for end in ("", "Mode"))
patch_fake_config = Internal("torch._functorch.config:patch")
dispatch_mode = Internal("torch.utils._python_dispatch:TorchDispatchMode")
without_dispatch_modes = Internal("torch.utils._python_dispatch:_disable_current_modes")
function_of = Attribute("_forward_cls")  # of the context of a custom function
schema, can_decompose = Attribute("_schema"), Attribute("_can_decompose")

mode_count = Internal("torch:_C._len_torch_dispatch_stack")
mode_at = Internal("torch:_C._get_dispatch_stack_at")
push_mode = Internal("torch:_C._push_on_torch_dispatch_stack")
_pop_mode = Internal("torch:_C._pop_torch_dispatch_stack")
_modes = Internal("torch.utils._python_dispatch")
_tell_compiler_of_modes = Internal(
    "torch:_C._dynamo.guards.set_is_in_mode_without_ignore_compile_internals", lambda is_in: None
)
_MODE_FLAGS = [name for name in vars(_modes.get()) if name.startswith("_is_in_")]
push_hooks = Internal("torch:_C._autograd._push_saved_tensors_default_hooks")
pop_hooks = Internal("torch:_C._autograd._pop_saved_tensors_default_hooks")
without_dispatch = Internal("torch:_C._DisableTorchDispatch")
without_functions = Internal("torch:_C.DisableTorchFunction")
without_subclass_functions = Internal("torch:_C.DisableTorchFunctionSubclass")
wrapper_subclass = Internal("torch:Tensor._make_wrapper_subclass")
cast_op = Internal("torch:ops.aten._to_copy.default")
can_share_data = Internal("torch:ops.aten._has_compatible_shallow_copy_type.default")
refuse_address = Internal("torch:_C._set_throw_on_mutable_data_ptr")
without_autocast = Internal("torch:_C._DisableAutocast")
excluding = Internal("torch:_C._SetExcludeDispatchKeyGuard")
set_excluded = Internal("torch:_C._dispatch_tls_set_dispatch_key_excluded")
_is_excluded = Internal("torch:_C._dispatch_tls_is_dispatch_key_excluded")
_has_kernel = Internal("torch:_C._dispatch_has_kernel_for_dispatch_key")
_keys_of = Internal("torch:_C._dispatch_keys")
_keys_after = Internal("torch:_C._dispatch_keyset_full_after")
_AUTOCAST = {
    name.removeprefix("Autocast").lower().replace("use1", "useone"): key
    for name, key in torch.DispatchKey.__members__.items()
    if name.startswith("Autocast")
}
FIRST_KEY_OF_MODES = "PythonTLSSnapshot"  # and of subclasses; other calls never reach it
VIEW_TRACKING = torch.DispatchKey.ADInplaceOrView
CONJUGATE, NEGATIVE = torch.DispatchKey.Conjugate, torch.DispatchKey.Negative
# It is off inside the `forward` of a custom function, which `no_grad` alone does not show.
forward_mode_enabled = Internal("torch:_C._is_fwd_grad_enabled")
next_node_number = Internal("torch:_C._autograd._get_sequence_nr")
node_number = Attribute("_sequence_nr")
function_from_graph = Internal("torch:_C._create_function_from_graph")
convolution_backend = Internal("torch:_C._select_conv_backend")
_dispatch_state = Internal("torch:_C._RestorePythonTLSSnapshot")
# While this count is on, `fullgraph=True` lets a function run uncompiled.
count_compiled_frames = Internal(
    "torch:_C._dynamo.eval_frame.set_fullgraph_compiled_frame_count", lambda count: -1
)
# The compiler's callback for new frames of Python. Setting it returns the one before.
set_frame_callback = Internal("torch:_C._dynamo.eval_frame.set_eval_frame", lambda callback: None)
backward_pass = Internal("torch:_C._current_graph_task_id")
_run_backward = Internal("torch.autograd:Variable._execution_engine.run_backward")
after_backward = Internal("torch.autograd:Variable._execution_engine.queue_callback")
assert_on_device = Internal("torch:_assert_async")

# There `is_exporting()` may be true under `torch.compile` too, which would lose the saving.
_COMPILES_AS_EXPORT = frameworks.version_of(torch) < (2, 14)


def under_export() -> bool:
    flags = torch.compiler
    return flags._is_exporting_flag if _COMPILES_AS_EXPORT else flags.is_exporting()


def has_hooks(module: nn.Module) -> bool:
    try:  # read directly, since every step asks this of every module
        forward = module._forward_hooks or module._forward_pre_hooks
        return bool(forward or module._backward_hooks or module._backward_pre_hooks)
    except AttributeError as error:
        raise MissingInternal(error.name) from None


def has_gradient_hook(weight: Tensor) -> bool:
    """Whether code runs when its gradient is complete, as an optimiser's step in backward does."""
    whole = weight if (viewed := base(weight)) is None else viewed
    return bool(getattr(whole, "_post_accumulate_grad_hooks", None))


def has_global_hooks() -> bool:
    """Whether hooks are registered for all modules, so that every child must really be called."""
    return any(table(nn.modules.module) for table in _GLOBAL_HOOKS)


def version_of(tensor: Tensor) -> int:
    try:  # read directly, since recording asks this of every tensor
        return tensor._version
    except RuntimeError:  # an inference tensor has no counter
        return 0
    except AttributeError as error:
        raise MissingInternal(error.name) from None


@contextlib.contextmanager
def profiled_thread() -> Iterator[list[str | int]]:
    """The list then gets the names of ops and scopes, and the bytes that the CPU took or freed."""
    events: list[str | int] = []
    only_memory = False, True, False, False, False
    _start_profiler(_profiler_config(_profiler_state.get().CPU, *only_memory, _profiler_options()))
    try:
        yield events
    finally:
        found = (x for thread in _stop_profiler() for x in thread if x.kind() != "pop")
        events += [x.name() or x.cpu_memory_usage() for x in found]


def gradients(results: list[Tensor], sources: list[Tensor], given: list[Tensor]) -> Any:
    """As `autograd.grad`, with the graph retained. That would import sympy, which takes 30 MiB."""
    options = {"allow_unreachable": True, "accumulate_grad": False}
    return _run_backward(tuple(results), tuple(given), True, False, tuple(sources), **options)


def fake_mode(**options: bool) -> Any:
    """Inside it, new tensors are fake. An op that needs data raises, and is not run on zeros."""
    _fake_tensor.get()  # without the class, `is_fake` would take every tensor for real
    return _fake_mode(allow_fallback_kernels=False, **options)


def is_fake(tensor: object) -> bool:
    """Whether it has a shape and no data. Tracing, and planning before a step, run on these."""
    return type(tensor) is _fake_tensor.found


def cpu_bytes(tensor: Tensor) -> int:
    """What it takes of the process's own memory, which is nothing on another device or if fake."""
    return tensor.nbytes if tensor.is_cpu and not is_fake(tensor) else 0


def has_own_ops(kind: Any) -> bool:
    """Whether a subclass of `Tensor` takes over its ops, as sharded and quantised ones do.

    A fake tensor leaves that to its mode, which is reached after ours.
    """
    takes_over = kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    return takes_over and kind is not _fake_tensor.found


def bare_op(op: Any) -> Any:
    """An op without its wrapper in Python."""
    return getattr(op, "_op", op)


def hide_from_compiler(function: _Callable) -> _Callable:
    """As `torch.compiler.disable`, but with no cost for each call and no import of the compiler."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


class AutogradFunction(torch.autograd.Function):
    """A compiled function may call `backward()`, and the compiler would then take up our passes."""

    def __init_subclass__(cls) -> None:
        hide_from_compiler(cls.backward)


def break_graph_at(function: Any) -> None:
    """The compiler never traces into it, and lets its caller run as it is."""
    function._torchdynamo_disable = True


def skip_own_frame(function: Callable[..., Any]) -> None:
    """The compiler starts no graph in it. It may trace it from a caller, or compile callees."""
    frames: Any = torch._C._dynamo.eval_frame
    actions = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*actions))


def is_compiled_wrapper(module: nn.Module) -> bool:
    return type(module).__name__ == "OptimizedModule"


def uncompiled_module(module: nn.Module) -> nn.Module:
    """What `torch.compile` was given, if it returned `module`."""
    return uncompiled_module(wrapped_module(module)) if is_compiled_wrapper(module) else module


class Compiled(NamedTuple):
    """`compiler(function)` compiles with the options that the user gave."""

    function: Callable[..., Any]
    compiler: Callable[[Any], Any]


def compiled_parts(value: object) -> Compiled | None:
    """For a function that `torch.compile` has returned."""
    if not isinstance(value, types.FunctionType) or value.__code__.co_name != "compile_wrapper":
        return None
    cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
    return Compiled(cells["fn"].cell_contents, cells["self"].cell_contents)


def run_while_compiling(function: Any) -> None:
    """As `torch.compiler.assume_constant_result`, but with no import of the compiler."""
    function._dynamo_marked_constant = True


class DispatchMode(dispatch_mode.get()):  # type: ignore[misc]
    """For a mode that calls `hide_from_compiler` itself."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def pop_mode_of_user() -> Any:
    """Those of torch's own machinery, such as that of fake tensors, lie below all others."""
    return _pop_mode(None)


def mode_flags() -> dict[str, bool]:
    """What entering a mode sets besides the stack of modes. The compiler reads these."""
    return {name: getattr(_modes.get(), name) for name in _MODE_FLAGS}


def set_mode_flags(flags: dict[str, bool]) -> None:
    vars(_modes.get()).update(flags)
    if (is_in := flags.get("_is_in_any_mode_without_ignore_compile_internals")) is not None:
        _tell_compiler_of_modes(is_in)


class Setting(NamedTuple):
    """A global switch that chooses among kernels. The public ones are ten times slower."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]


def switches(*names: str) -> list[Setting]:
    """Those that this version of torch has."""
    known = [name for name in names if hasattr(torch._C, f"_get_{name}")]
    return [Setting(getattr(torch._C, f"_get_{name}"), partial(_switch, name)) for name in known]


def _switch(name: str, value: Any) -> None:
    if name.startswith("deterministic_algorithms"):  # the two are set together
        mode = torch.are_deterministic_algorithms_enabled()
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        mode, warn_only = (mode, value) if name.endswith("warn_only") else (value, warn_only)
        torch._C._set_deterministic_algorithms(mode, warn_only=warn_only)
    else:
        getattr(torch._C, f"_set_{name}")(*value if isinstance(value, tuple) else [value])


def precisions(library: str, *ops: str) -> list[Setting]:
    """How float32 products round. Each comes after those from which it may inherit."""
    access = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
    levels = [("generic", "all"), *((library, op) for op in ("all", *ops))]
    return [Setting(*(partial(each, *level) for each in access)) for level in levels]


def inside_an_op() -> bool:
    """Whether the dispatcher is at work on an op. It is not while a custom function saves."""
    try:
        with _dispatch_state.call():
            return True
    except MissingInternal:
        raise
    except RuntimeError:
        return False


def autocast_now() -> dict[str, torch.dtype]:
    """The kinds of device on which autocast is on, each with its dtype."""
    kinds = (kind for kind, key in _AUTOCAST.items() if not _is_excluded(key))
    return {kind: torch.get_autocast_dtype(kind) for kind in kinds}


def autocast_inside(op_name: str | None) -> dict[str, torch.dtype]:
    """In a mode: what `autocast_now` would give in this op's kernel without the mode."""
    if op_name is None or not inside_an_op():
        return {}
    with _dispatch_state.call():
        found = autocast_now()
    return {kind: x for kind, x in found.items() if not _has_kernel(op_name, _AUTOCAST[kind])}


def run_kernel(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`op(*args, **kwargs)`, such that a mode sees the ops that it calls in place of itself."""
    tensors = (each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor))
    keys = functools.reduce(operator.or_, map(_keys_of, tensors))
    return op.redispatch(keys & _keys_after(torch.DispatchKey.Python), *args, **kwargs)


def bytes_of(tensor: Tensor) -> bytes:
    """Of a tensor without gaps on a CPU. No recording takes this for an access."""
    return ctypes.string_at(address_of(tensor), tensor.nbytes)


def outside_inference_mode() -> contextlib.AbstractContextManager[object]:
    is_inside = torch.is_inference_mode_enabled()
    return torch.inference_mode(False) if is_inside else contextlib.nullcontext()


def compiles_higher_order_op() -> bool:
    """`cond` and `flex_attention` need the compiler to find the tensors that they close over."""
    asking = getattr(sys.modules.get("torch._higher_order_ops.utils"), "_in_hop_compile", None)
    return bool(asking and asking())
