"""The private names of torch's compiler. Importing this module imports the compiler."""

import bisect
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from slimskip.backends import frameworks
from slimskip.backends.private import Attribute, Internal, MissingInternal
from slimskip.backends.torch import internals as core

_DYNAMO = "torch._dynamo."
present_tracer = Internal(_DYNAMO + "symbolic_convert:InstructionTranslator.current_tx")
frame_callback = Internal(_DYNAMO + "convert_frame:CatchErrorsWrapper")
frames = Internal(_DYNAMO + "eval_frame")
aot_backends = Internal(_DYNAMO + "backends.common")
inductor_config = Internal("torch._inductor.config")
_patch_inductor = Internal("torch._inductor.config:patch")
default_partition = Internal("torch._functorch.partitioners:default_partition")
enter_autocast = Internal("torch.amp.autocast_mode:_enter_autocast")
exit_autocast = Internal("torch.amp.autocast_mode:_exit_autocast")
set_grad_enabled = Internal("torch:_C._set_grad_enabled")

# What `torch.compile` asks for the callback of each call, and what AOT backends compile with.
callback_of_call, compile_aot = (
    Attribute("_callback_from_stance"),
    Attribute("aot_module_simplified"),
)
BACKWARD_NODE = "CompiledFunctionBackward"
raises_peak = Attribute("can_fusion_increase_peak_memory")
graph_backend = Attribute("compiler_fn")
wrapped_backend = Attribute("_torchdynamo_orig_backend")
clone_with_backend = Attribute("_clone_with_backend")


def has_hooks() -> bool:
    """Whether this version of torch has the names without which no graph can be planned."""
    try:
        for each in (present_tracer, inductor_config, enter_autocast, exit_autocast):
            each.get()
        set_grad_enabled.get()
        callback_of_call(frames.get())
        compile_aot(aot_backends.get())
        frame_callback.get()
    except MissingInternal:
        return False
    return True


def innermost_backend(backend: Any) -> Any:
    """The user's own, within the wrappers of the compiler and of DDP."""
    backend = getattr(getattr(backend, "__self__", None), "backend_compile_fn", backend)
    inner = getattr(backend, wrapped_backend.name, None)
    return backend if inner is None else innermost_backend(inner)


def with_backend(callback: Any, wrap: Callable[[Any], Any]) -> Any:
    """A callback like this one, whose backend is `wrap(backend)`."""
    converter = wrapped_backend(callback)
    backend = wrap(wrapped_backend(converter))
    return frame_callback(clone_with_backend(converter)(backend), callback.hooks)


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
    backends = aot_backends.get()
    original = compile_aot(backends)
    try:
        compile_aot.set(backends, lambda *args, **kwargs: replacement(original, *args, **kwargs))
        yield
    finally:
        compile_aot.set(backends, original)


def without_aot_cache() -> Any:
    return core.patch_fake_config(enable_autograd_cache=False, enable_remote_autograd_cache=False)


def is_inductor(partition: object) -> bool:
    return getattr(partition, "__module__", "").startswith("torch._inductor")


@contextlib.contextmanager
def inductor_settings(settings: dict[str, Any]) -> Iterator[None]:
    """Those that this version has. A CPU also gets a function for each kernel, as a GPU does.

    Inductor would join all loops between two products into one, and free nothing until that ends.
    """
    config = inductor_config.get()
    scheduler = Internal("torch._inductor.codegen.cpp:CppScheduling").found
    with contextlib.ExitStack() as undo:
        undo.enter_context(
            _patch_inductor({k: v for k, v in settings.items() if hasattr(config, k)})
        )
        if most := getattr(scheduler, "MAX_FUSED_KERNEL_ARGS_NUM", None):
            undo.callback(setattr, scheduler, "MAX_FUSED_KERNEL_ARGS_NUM", most)
            scheduler.MAX_FUSED_KERNEL_ARGS_NUM = 0
        yield


@contextlib.contextmanager
def fusing_only_neighbours() -> Iterator[None]:
    """Inductor fuses no two loops that have a product or another library's kernel between them.

    It would run the later one early, and hold its result for all that time.
    """
    kind = Internal("torch._inductor.scheduler:Scheduler").get()
    original = raises_peak(kind)

    @functools.lru_cache(1)
    def barriers(scheduler: Any) -> list[int]:
        return sorted(node.min_order for node in scheduler.nodes if node.is_extern())

    def is_refused(scheduler: Any, *pair: Any) -> Any:
        first, last = min(x.min_order for x in pair), max(x.max_order for x in pair)
        places = barriers(scheduler)
        is_apart = bisect.bisect_right(places, first) < bisect.bisect_left(places, last)
        return is_apart or original(scheduler, *pair)

    try:
        raises_peak.set(kind, is_refused)
        yield
    finally:
        raises_peak.set(kind, original)


def write_to_buffer() -> Any:
    """An op that returns its argument, which Inductor then cannot compute in a later loop."""
    Internal("torch._inductor.test_operators").get()
    return Internal("torch:ops._inductor_test.realize.default").get()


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
