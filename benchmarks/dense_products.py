"""How many convolutions and matrix products a Keras dense block gives a GPU. Needs no GPU."""

from typing import Any

import tensorflow as tf

from slimskip.layers.keras import DenseBlock

PRODUCTS = ("Conv", "MatMul", "BatchMatMul", "Einsum")


def count_products(graph: Any) -> int:
    """Those in the graph itself, and in each call of a function."""
    definition = graph.as_graph_def()
    bodies = {each.signature.name: each.node_def for each in definition.library.function}

    def count(nodes: Any) -> int:
        called = [node.attr["f"].func.name for node in nodes if "f" in node.attr]
        own = sum(node.op.startswith(PRODUCTS) for node in nodes)
        return own + sum(count(bodies[name]) for name in called)

    return count(definition.node)


def traced_step(block: DenseBlock, channels: int, device: str) -> Any:
    """The graph of one forward and backward pass. Tracing for a device does not need the device."""
    block.build((None, None, None, channels))

    def step(x: Any) -> Any:
        with tf.device(device):
            with tf.GradientTape() as tape:
                tape.watch(x)
                output = block(x, training=True)
            return tape.gradient(output, [x, *block.trainable_weights])

    signature = tf.TensorSpec((2, 14, 14, channels))
    return tf.function(step, autograph=False).get_concrete_function(signature).graph


def product_counts(device: str = "GPU:0") -> dict[str, int]:
    """For DenseNet-121's third block: 24 layers of growth 32 on 256 channels."""
    return {
        mode: count_products(traced_step(DenseBlock(24, 32, mode=mode), 256, device))
        for mode in ("plain", "lean")
    }
