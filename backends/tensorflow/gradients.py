"""Joining a hand-written backward pass to TensorFlow's autodiff."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from slimskip.backends.algorithms import nests
from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow import heap
from slimskip.backends.tensorflow.internals import is_recorded

BACKWARD_OF = "slimskip.gradient."


def backward_of(scope: str) -> Any:
    """Tells the profiler which layer a backward pass belongs to."""
    if tf.executing_eagerly():
        return tf.profiler.experimental.Trace(BACKWARD_OF + scope)
    return tf.name_scope(f"gradient_tape/{scope}/" if scope else "gradient_tape/")


@tf.autograph.experimental.do_not_convert
def attach(
    outputs: Sequence[Tensor],
    sources: Sequence[Tensor],
    backward: Callable[[list[Tensor], list[Tensor]], Sequence[Tensor | None]],
) -> list[Tensor]:
    """Declare `outputs` a function of `sources`, with `backward(sources, output_gradients)`.

    A second derivative through it raises.
    """
    scope = tf.get_current_name_scope()

    @tf.custom_gradient
    def bridge(*tensors: Tensor) -> tuple[list[Tensor], Callable[..., Any]]:
        def gradient(*incoming: Tensor) -> list[Tensor | None]:
            given = [densified(tensor) for tensor in incoming]
            heap.make_room(given)
            with backward_of(scope):
                result = list(backward(list(tensors), given))
            return _refusing_gradient(result, [*tensors, *(g for g in given if g is not None)])

        return [tf.identity(output) for output in outputs], gradient

    return list(bridge(*sources))


def _refusing_gradient(results: list[Tensor | None], sources: list[Tensor]) -> list[Tensor | None]:
    """If a tape is watching the backward pass, make it fail rather than find a partial answer."""
    if not is_recorded(sources):
        return results
    present, refill = nests.present(results)

    @tf.custom_gradient
    def refuse(*_: Tensor) -> tuple[list[Tensor], Callable[..., Any]]:
        def gradient(*_: Tensor) -> None:
            raise RuntimeError(
                'Second derivatives need mode="plain". Received: a lean or fast layer'
            )

        return [tf.identity(result) for result in present], gradient

    return refill(refuse(*sources))


def densified(gradient: Any) -> Tensor | None:
    return tf.convert_to_tensor(gradient) if isinstance(gradient, tf.IndexedSlices) else gradient
