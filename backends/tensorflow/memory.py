"""TensorFlow's memory, as `protocols.memory.Memory`."""

import functools
import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf

from slimskip.backends import host_memory
from slimskip.backends.tensorflow import internals
from slimskip.backends.tensorflow.devices import default_device, is_gpu, short_name


def free_bytes(layer: Any) -> int:
    """TensorFlow reserves the card, so what counts is the unused part of its allocator."""
    if not is_gpu(device := default_device()):
        return _free_on_host()
    used = tf.config.experimental.get_memory_info(device)["current"]
    return max(0, int(_allocator_limits()[device] - used))


def trained_bytes(layer: Any) -> int:
    return sum(math.prod(x.shape) * tf.as_dtype(x.dtype).size for x in layer.trainable_weights)


def present_trace() -> Hashable:
    if not tf.inside_function():
        return None
    graph = tf.compat.v1.get_default_graph()
    while graph.outer_graph is not None and graph.outer_graph.building_function:
        graph = graph.outer_graph
    return weakref.ref(graph), default_device()


def follow_backward(result: Any) -> None:
    """A tape does not tell."""


def measure(layer: Any, call: Callable[[], Any], note: Callable[[int], None]) -> Any:
    """Nothing is noted, since no Python runs with a graph."""
    return call()


def caches_in(result: Any) -> dict[str, int]:
    return {}


def _free_on_host() -> int:
    """With oneDNN, large tensors come from a pool that never shrinks, and grows by doubling."""
    free = host_memory.free_bytes()
    if not internals.uses_onednn():
        return free
    if (addresses := host_memory.free_addresses()) is not None:
        free = max(0, min(free, addresses // 2))
    pool = tf.config.experimental.get_memory_info("CPU:0")
    return free + int(pool["peak"] - pool["current"])


@functools.cache
def _allocator_limits() -> dict[str | None, int]:
    with tf.init_scope():
        session = tf.compat.v1.Session(graph=tf.Graph())
    try:
        return {short_name(x.name): x.memory_limit_bytes for x in session.list_devices()}
    finally:
        session.close()
