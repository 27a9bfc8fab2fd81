"""Joining a hand-written backward pass to TensorFlow's autodiff."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from slimskip.backends.algorithms import nests
from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow import heap, shared_memory
from slimskip.backends.tensorflow.internals import is_recorded, own_gradient, pause_tape, record_op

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
    rereads: Sequence[Tensor] = (),
    *,
    has_second_derivative: bool = False,
) -> list[Tensor]:
    """Declare `outputs` a function of `sources`, with `backward(sources, output_gradients)`.

    `rereads` are the tensors from outside that `backward` reads again. A second derivative through
    it raises, unless `backward` works from its `sources` alone, in differentiable ops.
    """
    scope, graph = tf.get_current_name_scope(), tf.compat.v1.get_default_graph()
    checked = filter(shared_memory.is_on_host, rereads if is_recorded(sources) else ())
    snapshots = [(tensor, shared_memory.snapshot(tensor)) for tensor in checked]

    @tf.custom_gradient
    def bridge(*tensors: Tensor) -> tuple[list[Tensor], Callable[..., Any]]:
        def gradient(*incoming: Tensor) -> list[Tensor | None]:
            given = [densified(tensor) for tensor in incoming]
            for tensor, before in snapshots:
                if shared_memory.snapshot(tensor) != before:
                    raise shared_memory.changed(tensor, scope or "a lean layer")
            heap.make_room(given)
            with backward_of(scope), shared_memory.guarding_reads_of(graph):
                result = list(backward(list(tensors), given))
            if has_second_derivative:
                return result
            return _refusing_gradient(result, [*tensors, *(g for g in given if g is not None)])

        return [tf.identity(output) for output in outputs], gradient

    return list(bridge(*sources))


def _refusing_gradient(results: list[Tensor | None], sources: list[Tensor]) -> list[Tensor | None]:
    """Make whatever differentiates the backward pass fail, rather than find a partial answer."""
    is_watched = is_recorded(sources)
    if tf.executing_eagerly() and not is_watched:
        return results
    present, refill = nests.present(results)
    with pause_tape():
        present = list(map(tf.identity, present))
    if is_watched:
        record_op("Identity", present, sources, _refuse)
    for result in filter(tf.is_symbolic_tensor, present):  # a graph needs no tape for it
        own_gradient.set(result.op, _refuse)
    return refill(present)


def _refuse(*_: Any) -> None:
    raise RuntimeError('Second derivatives need mode="plain". Received: a lean or fast layer')


def densified(gradient: Any) -> Tensor | None:
    return tf.convert_to_tensor(gradient) if isinstance(gradient, tf.IndexedSlices) else gradient
