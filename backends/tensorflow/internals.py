"""TensorFlow's private names. Most have a fallback that warns; the rest raise `MissingInternal`.

What a fallback loses is the saving, and never a number.
"""

import contextlib
import copy
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from slimskip.backends.frameworks import version_of, warn
from slimskip.backends.private import Attribute, Internal

_PYTHON, _XLA = "tensorflow.python.", "tensorflow.compiler.tf2xla.python.xla:"


def _optional(path: str, loss: str) -> Internal:
    return Internal(_PYTHON + path, lambda *_: None, loss)


# Hides ops from every open tape, which would otherwise keep all their results.
pause_tape = Internal(
    _PYTHON + "eager.record:stop_recording", contextlib.nullcontext, "eager steps save no memory"
)
# Whether a tape is watching any of a list of tensors.
is_recorded = Internal(_PYTHON + "eager.record:should_record_backprop")
add_callback, remove_callback = (
    _optional(f"framework.op_callbacks:{verb}_op_callback", "eager steps save no memory")
    for verb in ("add", "remove")
)
# How a list of tensors is watched: 0 by no tape, 1 by one that is not persistent, and else 2.
gradient_orders = _optional(
    "ops.gradients_util:PossibleTapeGradientTypes", "eager steps save less memory"
)
_UNTYPED = "under XLA a StepBuffer of another dtype than float32 needs a write before its loop"
create_handle_data = _optional("ops.handle_data_util:create_handle_data", _UNTYPED)
set_handle_data = _optional("ops.handle_data_util:set_handle_data", _UNTYPED)
in_xla = _optional("ops.control_flow_util:GraphOrParentsInXlaContext", "XLA saves less memory")
barrier = Internal(_XLA + "optimization_barrier", lambda *given: given, "XLA saves less memory")
# Without it, the mark that a kernel leaves in a graph makes saving fail.
is_saving = Internal(_PYTHON + "saved_model.save_context:in_save_context", lambda: False)

# A plan takes over the tape's entries with these. Without one of them it cannot run.
is_taping = Internal(_PYTHON + "eager.record:could_possibly_record")
record_op = Internal(_PYTHON + "eager.record:record_operation")
record_backward_only = Internal(_PYTHON + "eager.record:record_operation_backprop_only")
forget_op_of = Internal(_PYTHON + "pywrap_tfe:TFE_Py_TapeSetDeleteTrace")
pack_tangents = Internal(_PYTHON + "pywrap_tfe:TFE_Py_PackJVPs")
new_number = Internal(_PYTHON + "framework.ops:uid")
context = Internal(_PYTHON + "eager.context:context")
execution, recording = Internal(_PYTHON + "eager.execute"), Internal(_PYTHON + "eager.record")
concrete_function = Internal(
    _PYTHON + "eager.polymorphic_function.concrete_function:ConcreteFunction"
)
variable_accessed = Internal(_PYTHON + "ops.resource_variable_ops:variable_accessed")
run_op = Internal(_PYTHON + "eager.execute:quick_execute")
uses_onednn = Internal(_PYTHON + "util._pywrap_util_port:IsMklEnabled", lambda: False)
onednn_takes = Internal(
    _PYTHON + "util._pywrap_utils:IsDataTypeSupportedByOneDNNOnThisCPU",
    lambda dtype: dtype == tf.float32,
)
op_definition = Internal(_PYTHON + "framework.op_def_registry:get")
look_up_gradient = Internal(_PYTHON + "framework.ops:gradient_registry.lookup")
own_gradient, tensor_number = Attribute("_gradient_function"), Attribute("_id")
array_method = Attribute("_numpy")
add_control_inputs = Attribute("_add_control_inputs")
CUSTOM_GRADIENT, COLOCATION = "_gradient_op_type", "_class"
LOOP_OUTPUTS = "_num_original_outputs"  # an attribute of the ops that `tf.while_loop` makes
MUST_COMPILE, NOT_INLINED = "_XlaMustCompile", ("_noinline", "_implements", "api_implements")
# The modules of `silu` and of `tanh` in float64, and then those of Keras's quantised layers.
ELEMENTWISE_GRADIENTS = (_PYTHON + "ops.nn_impl", _PYTHON + "ops.math_ops")
KNOWN_GRADIENTS = (*ELEMENTWISE_GRADIENTS, "keras.src.quantizers.")

call_module = Internal(_XLA + "call_module")
any_platform = Internal(_XLA + "call_module_disable_check_platform")
graph_of_definition = Internal(_PYTHON + "framework.function_def_to_graph:function_def_to_graph")
get_function, add_function = Attribute("_get_function"), Attribute("_add_function_recursive")
replace_input = Attribute("_update_input")
handle_data = Internal(_PYTHON + "ops.handle_data_util:get_resource_handle_data")
copy_handle_data = Internal(_PYTHON + "ops.handle_data_util:copy_handle_data")
anonymous_name = Internal(_PYTHON + "eager.context:anonymous_name")

autograph_status = Internal(_PYTHON + "autograph.core.ag_ctx:control_status_ctx")
with_autograph = Internal(_PYTHON + "autograph.impl.api:tf_convert")
compiled_program = Internal("tensorflow.compiler.xla.service.hlo_pb2:HloProto")
profile_space = Internal("tensorflow.tsl.profiler.protobuf.xplane_pb2:XSpace")
gradients = Internal(_PYTHON + "ops.gradients_util:_GradientsHelper")  # of another graph's ops
gradient_function = Internal(_PYTHON + "eager.backprop:_gradient_function")
register_gradients = Internal(_PYTHON + "pywrap_tfe:TFE_Py_RegisterGradientFunction")


class TapeIdentity:
    """Stands for an eager tensor on a tape, which knows it only by its number and dtype."""

    __slots__ = ("_id", "dtype")

    def __init__(self, tensor: Any) -> None:
        self._id, self.dtype = tensor_number(tensor), tensor.dtype


class TapeWitness:
    """Stays on the tapes that are now on and watch any of `tensors`, and reaches no other.

    An eager tensor would not do, since its death would take entries off those tapes.
    """

    dtype = tf.float32

    def __init__(self, tensors: Sequence[Any]) -> None:
        self._id = new_number()
        record_backward_only("NoOp", [self], list(tensors), lambda _: None)

    def _shape_tuple(self) -> tuple[()]:
        return ()


def has_tangents(tensors: Sequence[Any]) -> bool:
    """Whether forward-mode differentiation follows them."""
    return bool(pack_tangents(tensors)[1])


def as_array(tensor: Any) -> Any:
    """The memory of an eager tensor, without a copy."""
    return array_method(tensor)()


def count_tapes(tensors: Sequence[Any]) -> int:
    """How many tapes watch any of them. Each takes one reference to the gradient of a new entry."""

    def gradient() -> None:
        """Never called, since the entry has no results."""

    before = sys.getrefcount(gradient)
    record_backward_only("NoOp", [], list(tensors), gradient)
    return sys.getrefcount(gradient) - before


def stock_gradient(op: Any) -> Any:
    """The registered one, which may be that of a `tf.custom_gradient`."""
    is_custom = op.type == "IdentityN" and CUSTOM_GRADIENT in op.node_def.attr
    try:
        return look_up_gradient(op.get_attr(CUSTOM_GRADIENT).decode() if is_custom else op.type)
    except LookupError:
        return None


def exporting() -> bool:
    """Keras sets no flag while it traces a model for export, so look for it among the callers."""
    frame = None if tf.executing_eagerly() else inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("keras.src.export.", _PYTHON + "saved_model.save")):
            return True
        frame = frame.f_back
    return False


def tapes_of_trace() -> set[Any]:
    """The open tapes of the function that is being traced. Only its local variables list them."""
    frame, found = inspect.currentframe(), set[Any]()
    while frame is not None and frame.f_code.co_name != "func_graph_from_py_func":
        found.update(x for x in frame.f_locals.values() if issubclass(type(x), tf.GradientTape))
        frame = frame.f_back
    return {tape for tape in found if getattr(tape, "_recording", False)}


class Patch:
    """Replaces the function `name` of a module or a class, while any thread has a handler."""

    def __init__(self, owner: Internal, name: str) -> None:
        self._owner, self._function = owner, Attribute(name)
        self._lock, self._stock = threading.Lock(), None
        self._handlers: dict[int, Callable[..., Any]] = {}

    def handler(self) -> Callable[..., Any] | None:
        """This thread's innermost one. No other is called."""
        return self._handlers.get(threading.get_ident())

    @contextlib.contextmanager
    def handled_by(self, handler: Callable[..., Any]) -> Iterator[None]:
        """Meanwhile this thread's calls go to `handler(the function itself, *arguments)`."""
        owner, thread = self._owner.get(), threading.get_ident()
        with self._lock:
            if not self._handlers:
                self._stock = stock = self._function(owner)
                self._function.set(owner, self._replacement_of(stock))
            outer, self._handlers[thread] = self.handler(), handler
        try:
            yield
        finally:
            with self._lock:
                if outer is None:
                    del self._handlers[thread]
                else:
                    self._handlers[thread] = outer
                if not self._handlers:
                    self._function.set(owner, self._stock)

    def _replacement_of(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        def replacement(*args: Any, **kwargs: Any) -> Any:
            handler = self.handler()
            return handler(stock, *args, **kwargs) if handler else stock(*args, **kwargs)

        return replacement


# By these Python puts an op on the tapes, puts any other entry there, and calls a `tf.function`.
_op_entries = Patch(execution, "record_gradient")
other_entries = Patch(recording, "record_operation")
function_calls = Patch(concrete_function, "_call_flat")


def after_each_recording(callback: Callable[..., None]) -> contextlib.AbstractContextManager[None]:
    """Call `callback(op_type, inputs, attrs, outputs)` whenever Python has put an op on the tapes.

    It does that for each op of a graph. Only the thread's innermost callback is called.
    """

    def record(stock: Callable[..., None], *op: Any) -> None:
        stock(*op)
        callback(*op)

    return _op_entries.handled_by(record)


@contextlib.contextmanager
def op_callback(callback: Callable[..., Any]) -> Iterator[None]:
    """In a graph, what it returns for an op replaces that op's results."""

    def handing_on(
        kind: Any, inputs: Any, attrs: Any, outputs: Any, *more: Any, **where: Any
    ) -> Any:
        """The next callback gets what this one returns, even if that is None."""
        replaced = callback(kind, inputs, attrs, outputs, *more, **where)
        return outputs if replaced is None and where.get("graph") is not None else replaced

    try:
        add_callback(handing_on)
        yield
    finally:
        with contextlib.suppress(KeyError):  # if an interrupt came before it was added
            remove_callback(handing_on)


@contextlib.contextmanager
def watching_taped_ops(callback: Callable[..., None]) -> Iterator[None]:
    """Call `callback(op_type, inputs, attrs, outputs)` once the tapes have seen an eager op.

    An op with a list among its arguments takes a slow path, which calls op callbacks too early, and
    names the op in bytes. Python puts that op on the tapes.
    """

    def on_slow_op(*op: Any) -> None:
        if tf.executing_eagerly():
            callback(*op)

    def on_op(kind: Any, inputs: Any, attrs: Any, outputs: Any, *_: Any, **where: Any) -> None:
        is_innermost = _op_entries.handler() is handler
        if is_innermost and isinstance(kind, str) and where.get("graph") is None:
            callback(kind, inputs, attrs, outputs)

    with after_each_recording(on_slow_op):
        handler = _op_entries.handler()
        with op_callback(on_op):
            yield


def functions_of(node: Any) -> list[str]:
    """The names of the functions that a `NodeDef` calls."""
    named = (each for value in node.attr.values() for each in (value.func, *value.list.func))
    return [each.name for each in named if each.name]


def op_types_in(op: Any) -> set[str]:
    """The types of the ops that do the work of `op`: its own, or those inside its functions."""
    types, waiting, seen = set(), [op.node_def], set[str]()
    while waiting:
        node = waiting.pop()
        names = functions_of(node)
        if not names:
            types.add(node.op)
        for name in set(names) - seen:
            seen.add(name)
            waiting += context().get_function_def(name).node_def
    return types


def eagerly() -> contextlib.AbstractContextManager[Any]:
    """A Jacobian traces the backward pass of an eager tape, whose saved tensors must stay eager."""
    return contextlib.nullcontext() if tf.executing_eagerly() else tf.init_scope()


def declare_elements(tensor_list: Any, dtype: Any) -> None:
    """Correct the dtype that a list was given before its first write."""
    if data := create_handle_data(tf.TensorShape(None), dtype):
        set_handle_data(tensor_list, data)


def compiling_with_xla() -> bool:
    """Whether the ops now being traced belong to a `jit_compile=True` function."""
    return not tf.executing_eagerly() and bool(in_xla(tf.compat.v1.get_default_graph()))


def _warn_if_barriers_are_dropped() -> None:
    """Older versions of XLA's CPU compiler remove them before it orders the ops."""
    if version_of(tf) < (2, 22) and not tf.config.get_visible_devices("GPU"):
        warn(
            "Before TensorFlow 2.22, XLA on a CPU undoes most of the saving. Results are "
            f"unchanged. Use jit_compile=False, or upgrade. Received: TensorFlow {tf.__version__}",
            stacklevel=1,
        )


def after(values: Sequence[Any], done: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Return `values` and `done` again, such that no reader of either starts before `done` exists.

    Without this a graph hoists recomputations to its start, and XLA merges them with the forward
    pass. Use the tensors that come back: XLA drops a barrier whose results are unused.
    """
    if tf.executing_eagerly():
        return list(values), list(done)
    if compiling_with_xla():
        _warn_if_barriers_are_dropped()
        tied = barrier(*values, *done)
        return list(tied[: len(values)]), list(tied[len(values) :])
    with tf.control_dependencies(done):
        return [tf.identity(value) for value in values], list(done)


def graph_called_by(op: Any) -> Any:
    """The graph of a nested function, with the shapes of this call."""
    function = get_function(op.graph)(op.get_attr("f").name)
    if all(tensor.shape.is_fully_defined() for tensor in function.graph.inputs):
        return function.graph
    definition = copy.deepcopy(function.cached_definition)
    # Shapes on record override inferred ones. Only a variable's has no other source.
    for holder in (*definition.arg_attr.values(), *definition.node_def):
        if "_output_shapes" in holder.attr:
            del holder.attr["_output_shapes"]
    for node in definition.node_def:
        if node.op == "ReadVariableOp":
            shape = function.graph.get_operation_by_name(node.name).outputs[0].shape
            node.attr["_output_shapes"].list.shape.append(shape.as_proto())
    with op.graph.as_default():
        shapes = [None if each.dtype == tf.resource else each.shape for each in op.inputs]
        return graph_of_definition(definition, input_shapes=shapes)


def compiled_blocks(function: Any, specs: Sequence[Any], captured: Sequence[Any]) -> Sequence[Any]:
    """XLA's allocations for a concrete function with such arguments. This compiles it."""
    program = context().get_compiler_ir(
        device_name=tf.identity(0.0).device,
        platform_name=None,
        function_name=function.name,
        flat_args=list(specs),
        captured_inputs=list(captured),
        stage="optimized_hlo_proto_serialized",
    )
    parsed = compiled_program()
    parsed.ParseFromString(program)
    return list(parsed.buffer_assignment.buffer_allocations)


def custom_entry_of(name: str) -> tuple[Any, int]:
    """The entry that `tf.custom_gradient` has registered by `name`, and how many results."""
    entry = _closed_over(look_up_gradient(name), "tape_grad_fn")
    return entry, _closed_over(entry, "flat_result_len") or 0


def custom_gradient_of(entry: Any) -> Any:
    """The function behind a tape's entry, if `tf.custom_gradient` has made that. Else None."""
    return _closed_over(entry, "grad_fn")


def held_by_call(entry: Any) -> list[tuple[Any, Any]] | None:
    """For the entry of a call of a `tf.function`: its graph's tensors, each with the one held."""
    if (held := _closed_over(entry, "remapped_captures")) is None:
        return None
    return list(zip(_closed_over(entry, "backward").captured_inputs, held, strict=True))


def takes_variables(entry: Any) -> bool:
    """Whether that function also returns gradients for variables."""
    return bool(_closed_over(entry, "variables"))


def module_of_gradient(name: str) -> str:
    """That of the function which `tf.custom_gradient` has registered by `name`, or ""."""
    return getattr(custom_gradient_of(custom_entry_of(name)[0]), "__module__", None) or ""


def _closed_over(function: Any, name: str) -> Any:
    if not inspect.isfunction(function) or name not in function.__code__.co_freevars:
        return None
    return (function.__closure__ or ())[function.__code__.co_freevars.index(name)].cell_contents
