"""An XLA custom call from TensorFlow, which has no op for one: a StableHLO module of one line.

Sizes may be unknown until XLA compiles. A result's sizes are then read off an argument.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow.internals import any_platform, call_module

_TYPES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "uint8": "ui8",
    "int32": "i32",
    "int64": "i64",
}
_MODULE_VERSION = 9


class Result(NamedTuple):
    shape: Sequence[Any]  # ints and scalar tensors
    dtype: str

    @property
    def known(self) -> list[int | None]:
        return [None if tf.is_tensor(size) else int(size) for size in self.shape]


def custom_call(
    target: str,
    attributes: Mapping[str, str],
    arguments: Sequence[Tensor],
    results: Sequence[Result],
    aliases: Mapping[int, int],
) -> list[Tensor]:
    """All buffers are row-major. `aliases` maps a result to the argument that it overwrites."""
    inputs = list(arguments)
    operands = [
        (f"%input{at}", _type_of(tensor), tensor.shape.rank) for at, tensor in enumerate(inputs)
    ]
    lines, options = [], []
    dynamic = any(
        None in each for each in [*(x.shape.as_list() for x in inputs), *(r.known for r in results)]
    )
    if dynamic:
        for at, result in enumerate(results):
            # A tensor without elements carries the sizes into the module.
            carrier = tf.zeros(tf.convert_to_tensor([0, *result.shape], tf.int64))
            carrier.set_shape([0, *result.known])
            lines += _read_shape(f"%shape{at}", f"%input{len(inputs)}", carrier)
            inputs.append(carrier)
            operands.append((f"%shape{at}", f"tensor<{len(result.shape)}xi32>", 1))
        places = list(range(len(arguments), len(operands)))
        options.append(f"indices_of_shape_operands = dense<{places}> : tensor<{len(places)}xi64>")
    pairs = [
        f"#stablehlo.output_operand_alias<output_tuple_indices = [{at if results[1:] else ''}], "
        f"operand_index = {argument}, operand_tuple_indices = []>"
        for at, argument in aliases.items()
    ]
    config = ", ".join(f'{name} = "{_escaped(text)}"' for name, text in attributes.items())
    options += [
        "api_version = 4 : i32",
        f"backend_config = {{{config}}}",
        f"operand_layouts = [{', '.join(_layout(rank) for _, _, rank in operands)}]",
        f"result_layouts = [{', '.join(_layout(len(result.shape)) for result in results)}]",
        f"output_operand_aliases = [{', '.join(pairs)}]",
    ]
    names = ", ".join(f"%result{at}" for at in range(len(results)))
    types = ", ".join(_type(result.known, result.dtype) for result in results)
    lines.append(
        f"{names} = stablehlo.custom_call @{target}({', '.join(name for name, _, _ in operands)}) "
        f"{{{', '.join(options)}}} : ({', '.join(kind for _, kind, _ in operands)}) -> ({types})"
    )
    signature = ", ".join(f"%input{at}: {_type_of(tensor)}" for at, tensor in enumerate(inputs))
    module = [
        f"module attributes {{jax.uses_shape_polymorphism = {str(dynamic).lower()}}} {{",
        f"func.func public @main({signature}) -> ({types}) {{",
        *lines,
        f"return {names} : {types}",
        "}}",
    ]
    found = call_module(
        inputs,
        version=_MODULE_VERSION,
        module="\n".join(module),
        Tout=[tf.as_dtype(result.dtype) for result in results],
        Sout=[result.known for result in results],
        platforms=["CPU"],
        disabled_checks=[any_platform()],
    )
    return list(found)


def _read_shape(name: str, source: str, carrier: Tensor) -> list[str]:
    """Lines that gather all but the first of the carrier's sizes into a vector."""
    axes = range(1, carrier.shape.rank)
    if not axes:
        return [f"{name} = stablehlo.constant dense<> : tensor<0xi32>"]
    lines = []
    for axis in axes:
        lines += [
            f"{name}_size{axis} = stablehlo.get_dimension_size {source}, dim = {axis} "
            f": ({_type_of(carrier)}) -> tensor<i32>",
            f"{name}_{axis} = stablehlo.reshape {name}_size{axis} : (tensor<i32>) -> tensor<1xi32>",
        ]
    parts = ", ".join(f"{name}_{axis}" for axis in axes)
    kinds = f"({', '.join(['tensor<1xi32>'] * len(axes))}) -> tensor<{len(axes)}xi32>"
    return [*lines, f"{name} = stablehlo.concatenate {parts}, dim = 0 : {kinds}"]


def _type_of(tensor: Tensor) -> str:
    return _type(tensor.shape.as_list(), tensor.dtype.name)


def _type(shape: Sequence[int | None], dtype: str) -> str:
    sizes = "".join("?x" if size is None else f"{size}x" for size in shape)
    return f"tensor<{sizes}{_TYPES[dtype]}>"


def _layout(rank: int) -> str:
    return f"dense<{list(reversed(range(rank))) or ''}> : tensor<{rank}xindex>"


def _escaped(text: str) -> str:
    return text.replace("\\", "\\5C").replace('"', "\\22")
