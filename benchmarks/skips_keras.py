"""Skip graphs and skip concatenation in Keras on TensorFlow, beside the loops that they replace.

python -m benchmarks.skips_keras [graph xla chain max]
"""

import sys

from benchmarks.harness import Case, compare

STAGES = [(32, 1)] * 3 + [(64, 2)] * 3 + [(128, 4)] * 4  # (width, stride) of each node
ON_TENSORFLOW = {"KERAS_BACKEND": "tensorflow"}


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


def as_step(model, forward, x, runtime, task="training"):
    """A training step ends in an update, as in `fit`, so that no gradient is a result to keep."""
    import tensorflow as tf

    def step(x):
        if task == "forward":
            return forward(x)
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
    import tensorflow as tf

    from slimskip.layers.keras import SkipGraph

    nodes = all_to_all(stages, pool)
    model = SkipGraph(["x"], [list(nodes)[-1]], nodes, mode="plain" if way == "loop" else way)
    x = tf.random.normal((4, side, side, 5))
    model.build(x.shape)

    def loop(x):
        values, gates = {"x": x}, model.gates()
        for name, node in nodes.items():
            terms = [
                gates[edge.source, name] * edge.adapter(values[edge.source], training=True)
                if edge.adapter
                else values[edge.source]
                for edge in node.edges
            ]
            merged = tf.concat(terms, -1) if node.merge == "concat" else sum(terms[1:], terms[0])
            values[name] = node.block(merged, training=True)
        return values[name]

    return as_step(model, loop if way == "loop" else lambda x: model(x, training=True), x, runtime)


def chain(way, runtime="graph", task="forward", side=64):
    """Sixteen convolutions of width 32. The result is [8, side, side, 512]."""
    import keras
    import tensorflow as tf

    from slimskip.layers.keras import SkipConcat

    convolutions = [keras.layers.Conv2D(32, 3, padding="same") for _ in range(16)]
    model = SkipConcat(convolutions, connect="chain", keep_input=False)
    x = tf.random.normal((8, side, side, 32))
    model.build(x.shape)

    def pairwise(x):
        result = last = convolutions[0](x)
        for convolution in convolutions[1:]:
            last = convolution(last)
            result = tf.concat([result, last], -1)
        return result

    return as_step(model, pairwise if way == "pairwise" else model, x, runtime, task)


def case(builder, **options):
    return Case(f"benchmarks.skips_keras:{builder}", options)


def main(parts=("graph", "xla", "chain", "max")):
    settings = {"graph": ("graph", "average"), "xla": ("xla", "average"), "max": ("graph", "max")}
    for runtime, pool in (settings[part] for part in parts if part in settings):
        ways = ("loop", "lean", "fast") if pool == "max" else ("loop", "lean")
        cases = {way: case("graph", way=way, runtime=runtime, pool=pool) for way in ways}
        title = f"Ten nodes, 45 adapters with {pool} pooling: a training step ({runtime})"
        compare(title, cases, rounds=5, env=ON_TENSORFLOW)
    for task in ("forward", "training") if "chain" in parts else ():
        cases = {
            f"{way}, {runtime}": case("chain", way=way, runtime=runtime, task=task)
            for runtime in ("eager", "graph")
            for way in ("pairwise", "lean")
        }
        title = f"A chain of 16 convolutions with a result of 64 MiB: {task}"
        compare(title, cases, rounds=3, env=ON_TENSORFLOW)


if __name__ == "__main__":
    main(*[sys.argv[1:]] if sys.argv[1:] else [])
