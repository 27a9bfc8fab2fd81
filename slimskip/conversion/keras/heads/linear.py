"""Reading a head as the fused pass takes it: a product, a bias, a soft cap and a softmax."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from slimskip.backends.algorithms.loss import cross_entropy
from slimskip.backends.keras.scope import stored_value
from slimskip.conversion.keras.heads.search import Head, RowOp
from slimskip.layers.keras.decoding.heads import weights_of
from slimskip.layers.keras.dispatch import backend, keras


class Linear(NamedTuple):
    """`ends_in_softmax` is false if anything follows the softmax, even a cast."""

    weights: cross_entropy.Head
    cap: float | None
    has_softmax: bool
    ends_in_softmax: bool


def as_linear(head: Head) -> Linear | None:
    """None if the head does anything else, or is quantised."""
    ops = _spelled_out(head.ops)
    product, *rest = (op for op in ops if op.kind not in ("cast", "slice"))
    biases = []
    while rest and rest[0].kind == "add" and _is_bias(rest[0].operands[0], head.classes):
        biases.append(value_of(rest.pop(0).operands[0]))
    cap = _soft_cap(rest[:3])
    after = [op.kind for op in (rest if cap is None else rest[3:])]
    if after not in ([], ["softmax"]) or getattr(product.operation, "quantization_mode", None):
        return None
    if product.kind == "matmul":
        weight, bias = keras.ops.transpose(value_of(product.operands[0])), None
    else:
        weight, bias = weights_of(product.operation)
    for more in biases:
        bias = more if bias is None else keras.ops.add(bias, more)
    if not head.trains_weights:  # which spares a product, and a gradient as large as the head
        weight = keras.ops.stop_gradient(weight)
    return Linear(cross_entropy.Head(weight, bias), cap, bool(after), ops[-1].kind == "softmax")


def value_of(variable: Any) -> Any:
    """As a tensor that no autocast has rounded."""
    return backend.as_tensor(stored_value(variable))


def _spelled_out(ops: Sequence[RowOp]) -> list[RowOp]:
    """`ops`, with what a layer does after its product as ops of their own."""
    first, *rest = ops
    if first.kind != "layer":
        return list(ops)
    layer, own = first.operation, []
    if isinstance(layer, keras.layers.TimeDistributed):
        layer, rest = layer.layer, [RowOp("cast", None), *rest]  # it copies its layer's results
    if (cap := getattr(layer, "logit_soft_cap", None)) is not None:
        own = [RowOp("divide", None, (cap,)), RowOp("tanh", None), RowOp("multiply", None, (cap,))]
    if (activation := getattr(layer, "activation", None)) not in (None, keras.activations.linear):
        own = [RowOp(activation.__name__, None)]
    return [RowOp("layer", layer), *own, *rest]


def _soft_cap(ops: Sequence[RowOp]) -> float | None:
    """The `cap` of `tanh(x / cap) * cap`."""
    if [op.kind for op in ops] != ["divide", "tanh", "multiply"]:
        return None
    (divisor,), _, (factor,) = (op.operands for op in ops)
    are_numbers = not any(isinstance(each, keras.Variable) for each in (divisor, factor))
    return float(divisor) if are_numbers and divisor == factor and divisor > 0 else None


def _is_bias(operand: Any, classes: int) -> bool:
    return isinstance(operand, keras.Variable) and operand.shape[0] == classes
