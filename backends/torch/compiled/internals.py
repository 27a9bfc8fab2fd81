"""The private names of torch's compiler.

Uncompiled steps import this module too, once any library has loaded the tracer. So names that would
load more of the compiler, which takes 20 MiB, are looked up only where they are used.
"""

import bisect
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx

from slimskip.backends import frameworks
from slimskip.backends.private import Attribute, Internal, MissingInternal
from slimskip.backends.torch import internals as core

_DYNAMO, _INDUCTOR = "torch._dynamo.", "torch._inductor."
_UNPLANNED = "a compiled step may take more memory than its plan says"
_SETTINGS = {
    "realize_reads_threshold": 1,  # or each reader computes a shared sum, and keeps all its terms
    "allow_buffer_reuse": False,  # or a dead buffer is held until the next of its size is needed
    "reorder_for_peak_memory": False,
}

present_tracer = Internal(_DYNAMO + "symbolic_convert:InstructionTranslator.current_tx")
frame_callback = Internal(_DYNAMO + "convert_frame:CatchErrorsWrapper")
frames = Internal(_DYNAMO + "eval_frame")
inductor_config = Internal(_INDUCTOR + "config")
_patch_inductor = Internal(_INDUCTOR + "config:patch")
enter_autocast = Internal("torch.amp.autocast_mode:_enter_autocast")
exit_autocast = Internal("torch.amp.autocast_mode:_exit_autocast")
set_grad_enabled = Internal("torch:_C._set_grad_enabled")

# What `torch.compile` asks for the callback of each call, and what AOT backends compile with.
callback_of_call, compile_aot = (
    Attribute("_callback_from_stance"),
    Attribute("aot_module_simplified"),
)
BACKWARD_NODE = "CompiledFunctionBackward"
graph_backend = Attribute("compiler_fn")
wrapped_backend = Attribute("_torchdynamo_orig_backend")
clone_with_backend = Attribute("_clone_with_backend")


def has_hooks() -> bool:
    """Whether this version of torch has the tracer's names, without which no graph is planned."""
    try:
        for each in (frame_callback, inductor_config, _patch_inductor):
            each.get()
        for each in (present_tracer, enter_autocast, exit_autocast, set_grad_enabled):
            each.get()
        callback_of_call(frames.get())
        clone_with_backend(Internal(_DYNAMO + "convert_frame:ConvertFrame").get())
    except MissingInternal:
        return False
    return True


def has_aot_hooks() -> bool:
    """Likewise for the names of AOTAutograd, which this loads."""
    try:
        compile_aot(_aot_backends())
        default_partition()
    except MissingInternal:
        return False
    return True


def _aot_backends() -> Any:
    return Internal(_DYNAMO + "backends.common").get()


def default_partition() -> Any:
    return Internal("torch._functorch.partitioners:default_partition").get()


def buffer_writing_op() -> Any:
    """It returns its argument, which Inductor then cannot compute inside a later loop."""
    path = _INDUCTOR + "test_operators:torch.ops._inductor_test.realize.default"
    return Internal(path, torch.ops.aten.clone.default, _UNPLANNED).get()


def innermost_backend(backend: Any) -> Any:
    """The user's own, within the wrappers of the compiler and of DDP."""
    backend = getattr(getattr(backend, "__self__", None), "backend_compile_fn", backend)
    inner = getattr(backend, wrapped_backend.name, None)
    return backend if inner is None else innermost_backend(inner)


def with_backend(callback: Any, wrap: Callable[[Any], Any]) -> Any:
    """A callback like this one, whose backend is `wrap(backend)`."""
    original = wrapped_backend(callback)

    def converter_for(backend: Any) -> Any:
        converter = clone_with_backend(original)(backend)

        @functools.wraps(converter, ())
        def convert(*args: Any, **kwargs: Any) -> Any:
            with core.without_dispatch_modes():  # under DDP torch would compile with the tape on
                return converter(*args, **kwargs)

        setattr(convert, clone_with_backend.name, converter_for)
        return convert

    return frame_callback(converter_for(wrap(wrapped_backend(original))), callback.hooks)


class _Idle(core.DispatchMode):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **kwargs or {})


def expect_a_mode_for(kind: type) -> None:
    """Let code that a backend of this kind has compiled pass its guards under a dispatch mode.

    torch 2.9 makes guards with the modes off and checks them with the modes on.
    """
    traced = Internal(_DYNAMO + "convert_frame:DynamoOutput").found
    if frameworks.version_of(torch) >= (2, 11) or traced is None:
        return
    original = traced.build_guards

    def build_guards(self: Any, *args: Any, **kwargs: Any) -> Any:
        backend = innermost_backend(graph_backend(self.tracer_output.output_graph))
        with _Idle() if isinstance(backend, kind) else contextlib.nullcontext():
            return original(self, *args, **kwargs)

    traced.build_guards = build_guards


@contextlib.contextmanager
def compiling_with(replacement: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile AOT backends call `replacement(original, ...)`. Only one thread compiles."""
    backends = _aot_backends()
    original = compile_aot(backends)
    try:
        compile_aot.set(backends, lambda *args, **kwargs: replacement(original, *args, **kwargs))
        yield
    finally:
        compile_aot.set(backends, original)


def without_aot_cache() -> Any:
    return core.patch_fake_config(enable_autograd_cache=False, enable_remote_autograd_cache=False)


def is_inductor(partition: object) -> bool:
    return getattr(partition, "__module__", "").startswith(_INDUCTOR)


@contextlib.contextmanager
def inductor_as_planned() -> Iterator[None]:
    """Meanwhile Inductor makes and frees its buffers in the graph's order, which a plan counts on.

    Its cache knows nothing of the patches, but the settings keep this code apart from all other.
    """
    config = inductor_config.get()
    settings = {name: value for name, value in _SETTINGS.items() if hasattr(config, name)}
    with (
        _patch_inductor(settings),
        # A CPU would join all loops between two products into one function, which frees nothing.
        _patched("codegen.cpp:CppScheduling", "MAX_FUSED_KERNEL_ARGS_NUM", lambda most: 0),
        _patched("scheduler:Scheduler", "can_fusion_increase_peak_memory", _fusing_neighbours),
        _patched("fx_passes.post_grad", "should_prefer_unfused_addmm", _leaving_products),
        _patched("ir:ConcatKernel", "realize_into", _copying_parts),
    ):
        yield


def _patched(path: str, name: str, replace: Callable[[Any], Any]) -> Any:
    owner = Internal(_INDUCTOR + path).found
    if not hasattr(owner, name):
        frameworks.warn(f"Inductor has no `{name}`. Results are unchanged, but {_UNPLANNED}.")
        return contextlib.nullcontext()
    return mock.patch.object(owner, name, replace(getattr(owner, name)))


def _fusing_neighbours(refuses: Any) -> Any:
    """Refuses to fuse two loops that have a product or another library's kernel between them.

    The later loop would run early, and its result would be held for all that time.
    """

    @functools.lru_cache(1)
    def barriers(scheduler: Any) -> list[int]:
        return sorted(node.min_order for node in scheduler.nodes if node.is_extern())

    def is_refused(scheduler: Any, *pair: Any) -> Any:
        first, last = min(x.min_order for x in pair), max(x.max_order for x in pair)
        places = barriers(scheduler)
        is_apart = bisect.bisect_right(places, first) < bisect.bisect_left(places, last)
        return is_apart or refuses(scheduler, *pair)

    return is_refused


def _leaving_products(refuses: Any) -> Any:
    """Refuses to join a product with a later sum, unless the sum comes right after it.

    The product would run late, and its factors would be held for all that time. That can happen
    to the first term of a shared weight's gradient.
    """

    def is_refused(match: Any) -> Any:
        total = match.output_node()
        return total.prev not in match.nodes or refuses(match)

    return is_refused


def _copying_parts(write_part: Any) -> Any:
    """A concatenation copies its parts, where Inductor would make each in its final place.

    The whole result would then exist from when its first part is made until the last is freed.
    """
    tensor, clone = (Internal(_INDUCTOR + x).get() for x in ("ir:TensorBox", "lowering:clone"))
    return staticmethod(
        lambda part, place: write_part(clone(part) if isinstance(part, tensor) else part, place)
    )


def captures_cuda_graphs() -> bool:
    return bool(inductor_config.get().triton.cudagraphs)


def as_boxed(function: Any) -> Any:
    """A compiled function that takes its arguments as one list."""
    return function if getattr(function, "_boxed_call", False) else lambda args: function(*args)


def mark_boxed(function: Any) -> Any:
    function._boxed_call = True
    return function


def _whole(description: Any) -> Any:
    """AOTAutograd describes each input and output, and a subclass by its parts."""
    is_part = type(description).__name__.startswith("Subclass")
    return _whole(description.base) if is_part else description


def argument_of(placeholder: fx.Node, arguments: Sequence[Any]) -> Any:
    """Among the traced graph's arguments, the one from which an input of forward comes, if any."""
    description = _whole(placeholder.meta.get("desc"))
    return arguments[description.idx] if type(description).__name__ == "PlainAOTInput" else None


def inputs_written_later(forward: fx.Graph) -> list[fx.Node]:
    """Those whose new values the graph returns, for its caller to copy into them."""
    outputs = map(_whole, forward.output_node().meta.get("desc") or ())
    written = [_whole(each.mutated_input) for each in outputs if hasattr(each, "mutated_input")]
    inputs = forward.find_nodes(op="placeholder")
    return [each for each in inputs if _whole(each.meta.get("desc")) in written]
