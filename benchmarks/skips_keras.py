"""The Keras cases of the skip benchmarks, on TensorFlow."""

import functools

from benchmarks.skips import STAGES


def all_to_all(stages, pool):
    import keras
    from keras import layers

    from slimskip.layers.keras import Edge, Node

    def residual(in_channels, width):
        x = keras.Input((None, None, in_channels))
        y = layers.Conv2D(width, 3, padding="same", use_bias=False)(x)
        y = layers.ReLU()(layers.BatchNormalization()(y))
        z = layers.BatchNormalization()(layers.Conv2D(width, 3, padding="same", use_bias=False)(y))
        return keras.Model(x, layers.ReLU()(z + (x if in_channels == width else y)))

    def adapter(source, target):
        steps = [layers.Conv2D(target[0], 1, use_bias=False), layers.BatchNormalization()]
        factor = target[1] // source[1]
        pooling = layers.AveragePooling2D if pool == "average" else layers.MaxPooling2D
        return keras.Sequential([*steps, *[pooling(factor)] * (factor > 1)])

    nodes = {"n0": Node(residual(5, stages[0][0]), [Edge("x")])}
    for index, stage in enumerate(stages[1:], start=1):
        edges = [Edge(f"n{i}", adapter(stages[i], stage), gated=True) for i in range(index)]
        last = index == len(stages) - 1
        block = residual(stage[0] * (index if last else 1), stage[0])
        nodes[f"n{index}"] = Node(block, edges, "concat" if last else "sum")
    return nodes


def as_step(model, forward, x, runtime):
    """A training step ends in an update, as in `fit`, so that no gradient is a result to keep."""
    import tensorflow as tf

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(forward(x)))
        variables = [variable.value for variable in model.trainable_variables]
        for variable, gradient in zip(variables, tape.gradient(loss, variables), strict=True):
            variable.assign_sub(1e-4 * gradient)
        return loss

    if runtime != "eager":
        step = tf.function(step, autograph=False, jit_compile=runtime == "xla")
    return lambda: step(x)


def graph(way, runtime="graph", pool="average", stages=STAGES, side=56):
    import keras
    import tensorflow as tf

    from slimskip.layers.keras import SkipGraph

    nodes, stock = all_to_all(stages, pool), way in ("loop", "remat")
    model = SkipGraph(["x"], [list(nodes)[-1]], nodes, mode="plain" if stock else way)
    x = tf.random.normal((4, side, side, 5))
    model.build(x.shape)

    def run_node(node, gates, sources):
        terms = [
            gate * edge.adapter(source, training=True) if edge.adapter else source
            for edge, gate, source in zip(node.edges, gates, sources, strict=True)
        ]
        merged = tf.concat(terms, -1) if node.merge == "concat" else sum(terms[1:], terms[0])
        return node.block(merged, training=True)

    def loop(x):
        values, gates = {"x": x}, model.gates()
        for name, node in nodes.items():
            call = functools.partial(run_node, node)
            values[name] = (keras.remat(call) if way == "remat" else call)(
                [gates[edge.source, name] if edge.gated else tf.ones(()) for edge in node.edges],
                [values[edge.source] for edge in node.edges],
            )
        return values[name]

    return as_step(model, loop if stock else lambda x: model(x, training=True), x, runtime)
