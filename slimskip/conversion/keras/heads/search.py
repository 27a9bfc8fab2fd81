"""Finding the head of a Keras model: the product that makes an output's logits, and what follows.

The search walks back from the output through calls that treat each row on its own. It enters a
nested model. It also enters a custom layer such as KerasHub's `MaskedLMHead`, by running that
layer's `call` on symbolic tensors, which shows its ops and computes nothing.
"""

import inspect
import weakref
from typing import Any, NamedTuple

from slimskip.backends.algorithms.loss.python_state import PythonState
from slimskip.backends.keras import internals
from slimskip.conversion.keras import graph as graphs
from slimskip.conversion.keras.graph import Functional, Graph, LayerNode, Symbol, functional_of
from slimskip.conversion.keras.stand_ins import is_patched
from slimskip.layers.keras.dispatch import keras

_layers = keras.layers
# By the name of the class behind `keras.ops`.
_UNARY = {"Cast": "cast", "Tanh": "tanh", "Softmax": "softmax", "LogSoftmax": "log_softmax"}
_BINARY = {
    "Add": "add",
    "Subtract": "subtract",
    "Multiply": "multiply",
    "Divide": "divide",
    "TrueDivide": "divide",
}
_ACTIVATIONS = {
    keras.activations.linear: "cast",
    keras.activations.tanh: "tanh",
    keras.activations.softmax: "softmax",
    keras.activations.log_softmax: "log_softmax",
}


class NoHead(Exception):
    """Says why an output cannot be made a chunk of rows at a time."""


class RowOp(NamedTuple):
    """`operation(x, *operands)`, which makes each row of its result from the same row of `x`."""

    kind: str
    operation: Any
    operands: tuple[Any, ...] = ()


class Head(NamedTuple):
    """How an output is made from its features.

    Attributes:
        path: the position of the call that holds `layer`, in each graph from the model's inward.
        layer: takes the features if the first op is a "layer", and gives them if it is a "matmul".
        classes: how many logits a row has.
        ops: the product, and then whatever follows it.
    """

    path: tuple[int, ...]
    layer: Any
    classes: int
    ops: tuple[RowOp, ...]

    @property
    def trains_weights(self) -> bool:
        product = self.ops[0]
        weights = product.operands if product.kind == "matmul" else self.layer.weights
        return any(weight.trainable for weight in weights)

    def then(self, *ops: RowOp) -> "Head":
        return self._replace(ops=(*self.ops, *ops))


def find_head(model: Any, output: int) -> Head:
    """The head of the output at that place among the flattened ones. Raises `NoHead`."""
    inner = functional_of(model)
    _check_calls_only(model)
    if inner is None:
        raise NoHead(f"`{model.name}` is not built from a graph of layers")
    graph = Graph(inner)
    return _head_of(graph, graph.outputs[output])


def _head_of(graph: Graph, symbol: Symbol) -> Head:
    call = _private_maker(graph, symbol)
    operation = call.operation
    if op := _as_row_op(call):
        return _head_of(graph, call.inputs[0]).then(op)
    if call.is_op("Matmul") and _is_weight(call.arguments[1], rank=2) and len(call.inputs) == 1:
        before = _private_maker(graph, call.inputs[0])
        if isinstance(before.operation, keras.Layer) and len(before.outputs) == 1:
            _check_calls_only(before.operation)
            product = RowOp("matmul", operation, call.arguments[1:])
            return Head((before.position,), before.operation, symbol.shape[-1], (product,))
    if _is_product(call):
        return Head((call.position,), operation, symbol.shape[-1], (RowOp("layer", operation),))
    place = next(at for at, each in enumerate(call.outputs) if each is symbol)
    if isinstance(operation, keras.Model) and _runs_its_graph(operation):
        head = find_head(operation, place)
        return head._replace(path=(call.position, *head.path))
    if not isinstance(operation, keras.Layer) or _is_of_a_library(operation):
        raise NoHead(f"they come from `{operation.name}`, which is no linear head")
    return _inside(call, place)._replace(path=(call.position,))


def _private_maker(graph: Graph, symbol: Symbol) -> LayerNode:
    """The call that makes `symbol`, if only one thing needs it."""
    call = graph.maker(symbol)
    if call is None or not keras.backend.is_float_dtype(symbol.dtype):
        raise NoHead("no linear head makes them")
    if len(graph.readers(symbol)) + sum(each is symbol for each in graph.outputs) > 1:
        raise NoHead(f"the model uses the result of `{call.operation.name}` twice")
    return call


def _as_row_op(call: LayerNode) -> RowOp | None:
    if len(call.inputs) != 1:
        return None
    operation, name, x = call.operation, type(call.operation).__name__, call.inputs[0]
    on_rows = getattr(operation, "axis", -1) == -1
    if call.is_layer(_layers.Activation) and operation.activation in _ACTIVATIONS:
        return RowOp(_ACTIVATIONS[operation.activation], operation)
    if on_rows and (call.is_layer(_layers.Softmax) or call.is_op(*_UNARY)):
        return RowOp(_UNARY[name], operation)
    operands = tuple(each for each in call.arguments if each is not x)
    if len(operands) != 1:
        return None
    if call.is_op("GetItem") and _slices_rows(operands[0], len(x.shape)):
        return RowOp("slice", operation, operands)
    is_in_order = call.arguments[0] is x or call.is_op("Add", "Multiply")
    is_constant = type(operands[0]) in (int, float) or _is_weight(operands[0], rank=1)
    if call.is_op(*_BINARY) and is_in_order and is_constant:
        keeps_shape = call.outputs[0].shape == x.shape
        return RowOp(_BINARY[name], operation, operands) if keeps_shape else None
    return None


def _is_weight(operand: Any, rank: int) -> bool:
    return isinstance(operand, keras.Variable) and len(operand.shape) == rank


def _slices_rows(key: Any, rank: int) -> bool:
    """As in `logits[:, :-1]`, which keeps every sample and every class."""
    if not isinstance(key, tuple) or not all(isinstance(each, slice) for each in key):
        return False
    return all(each == slice(None) for each in (*key[:1], *key[rank - 1 :]))


def _is_product(call: LayerNode) -> bool:
    layer = call.operation
    inner = layer.layer if type(layer) is _layers.TimeDistributed else layer
    runs = getattr(type(inner), "call", None)
    if runs is _layers.ReversibleEmbedding.call:
        if call.keywords.get("reverse") is not True:
            return False
    elif runs is not _layers.Dense.call or inner.activation not in _ACTIVATIONS:
        return False
    for each in (layer, inner):
        _check_calls_only(each)
    if inner.quantization_mode not in (None, "int8", "int4"):
        raise NoHead(f"`{inner.name}` is quantised to {inner.quantization_mode}")
    return True


def _check_calls_only(layer: Any) -> None:
    """Nothing but the layer's caller may see its results."""
    if layer.activity_regularizer is not None:
        raise NoHead(f"`{layer.name}` has an activity regulariser")
    if is_patched(layer) or getattr(internals.remat_mode(layer), "mode", None):
        raise NoHead(f"`{layer.name}` has a patched `call` or rematerialisation")
    for cls in type(layer).__mro__:
        # KerasHub's tasks only check their inputs there.
        if "__call__" in vars(cls) and not cls.__module__.startswith("keras"):
            raise NoHead(f"`{layer.name}` has its own `__call__`")


def _runs_its_graph(model: Any) -> bool:
    return type(model).call in (Functional.call, keras.Sequential.call)


def _is_of_a_library(layer: Any) -> bool:
    """The other layers of Keras and of slimskip hold no head that could be chunked."""
    return bool(type(layer).call.__module__.startswith(("keras.", "slimskip.")))


# A head that was found is looked for again in each trace or eager step, since the layer's Python
# may change it. One that was not found only stays whole.
_not_found: weakref.WeakKeyDictionary[Any, dict[int, str]] = weakref.WeakKeyDictionary()


def _inside(call: LayerNode, place: int) -> Head:
    """The head within a custom layer. It must be the same in training and in inference."""
    layer = call.operation
    _check_calls_only(layer)
    if reason := _not_found.setdefault(layer, {}).get(place):
        raise NoHead(reason)
    for each in internals.flatten_layers(layer):
        if not each.built and type(each).build is not keras.Layer.build:
            raise NoHead(f"`{each.name}` is not built")  # undoing the call would half build it
    takes_training = "training" in inspect.signature(type(layer).call).parameters
    modes = [{"training": True}, {"training": False}] if takes_training else [{}]
    try:
        first, *others = (_head_of_call(call, place, options) for options in modes)
        if any(_outline(other) != _outline(first) for other in others):
            raise NoHead(f"`{layer.name}` makes them in another way in training")
    except NoHead as error:
        _not_found[layer][place] = str(error)
        raise
    return first


def _head_of_call(call: LayerNode, place: int, options: dict[str, Any]) -> Head:
    layer = call.operation
    layers, function = internals.flatten_layers(layer), type(layer).call
    inputs = {id(x): keras.KerasTensor(x.shape, x.dtype) for x in call.inputs}
    args, kwargs = call.filled_in(inputs)
    training, stored = graphs.get_training(layer), _symbols_in(layers)
    try:
        with PythonState(layers).restored(), keras.StatelessScope():
            outputs = keras.tree.flatten(function(layer, *args, **kwargs | options))
            graph = Graph(keras.Function(list(inputs.values()), outputs, name=layer.name))
            stores_more = _symbols_in(layers) != stored
    except Exception:
        raise NoHead(f"`{layer.name}` does more than call layers and `keras.ops`") from None
    finally:
        graphs.set_training(layer, training)
    if stores_more:
        raise NoHead(f"`{layer.name}` stores a tensor of its call")
    head = _head_of(graph, outputs[place])
    # While the outer layer runs, its calls of the inner one cannot be told apart.
    if len(head.path) > 1 or _uses(graph, head.layer) > 1:
        raise NoHead(f"`{layer.name}` may call `{head.layer.name}` twice")
    return head._replace(
        ops=tuple(op._replace(operation=_plus) if op.kind == "add" else op for op in head.ops)
    )


def _plus(x: Any, bias: Any) -> Any:
    """A layer's own code usually has `+`, whose gradient rounds otherwise than `ops.add`'s."""
    is_mixed = getattr(bias, "dtype", x.dtype) != x.dtype
    return keras.ops.add(x, bias) if is_mixed else x + bias


def _uses(graph: Graph, layer: Any) -> int:
    callers = (call.operation for call in graph.calls if isinstance(call.operation, keras.Layer))
    return sum(layer in internals.flatten_layers(each) for each in callers)


def _symbols_in(layers: list[Any]) -> set[int]:
    values = [value for layer in layers for value in vars(layer).values()]
    for container in [each for each in values if isinstance(each, list | tuple | dict)]:
        values += container.values() if isinstance(container, dict) else container
    return {id(value) for value in values if isinstance(value, keras.KerasTensor)}


def _outline(head: Head) -> list[Any]:
    """Equal for heads that compute the same. A variable's `==` would compare its values."""
    operands = (x for op in head.ops for x in op.operands)
    named = (id(x) if isinstance(x, keras.Variable) else x for x in operands)
    return [head.layer, *(op.kind for op in head.ops), *named]
