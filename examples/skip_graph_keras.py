"""Train a two-stream video graph in Keras, and print its memory beside the plain loop's.

    KERAS_BACKEND=tensorflow python -m examples.skip_graph_keras    # or torch

Clips show a square that drifts in one of four directions, which is their class.
"""

import keras
from keras import layers
from skip_clips import CLASSES, FRAMES, STAGES, make_clips, parse_flags, report, train

from slimskip.layers.keras import Edge, Node, SkipGraph


def residual(in_channels, width):
    x = keras.Input((None, None, None, in_channels))
    y = layers.Conv3D(width, (1, 3, 3), padding="same", use_bias=False)(x)
    y = layers.ReLU()(layers.BatchNormalization()(y))
    y = layers.Conv3D(width, (3, 1, 1), padding="same", use_bias=False)(y)
    shortcut = x if in_channels == width else layers.Conv3D(width, 1)(x)
    return keras.Model(x, layers.ReLU()(layers.BatchNormalization()(y) + shortcut))


def adapter(source, target):
    pool = target[1] // source[1]
    steps = [layers.Conv3D(target[0], 1, use_bias=False), layers.BatchNormalization()]
    return keras.Sequential(steps + [layers.AveragePooling3D((1, pool, pool))] * (pool > 1))


def make_nodes(stages):
    nodes = {
        "n0": Node(residual(3, stages[0][0]), [Edge("rgb")]),
        "n1": Node(residual(2, stages[1][0]), [Edge("flow")]),
    }
    for index, stage in enumerate(stages[2:], start=2):
        edges = [Edge(f"n{i}", adapter(stages[i], stage), gated=True) for i in range(index)]
        nodes[f"n{index}"] = Node(residual(stage[0], stage[0]), edges)
    edges = [Edge(f"n{i}", adapter(stage, (16, 4))) for i, stage in enumerate(stages)]
    head = [layers.ReLU(), layers.GlobalAveragePooling3D(), layers.Dense(CLASSES)]
    nodes["out"] = Node(keras.Sequential(head), edges, merge="concat")
    return nodes


class PlainLoop(keras.Layer):
    """What the graph replaces, on the same layers and gates."""

    def __init__(self, graph):
        super().__init__()
        self.graph = graph

    def call(self, inputs):
        values, gates = dict(zip(["rgb", "flow"], inputs, strict=True)), self.graph.gates()
        for name, node in self.graph.nodes.items():
            terms = []
            for edge in node.edges:
                term = values[edge.source]
                term = term if edge.adapter is None else edge.adapter(term)
                terms.append(gates[edge.source, name] * term if edge.gated else term)
            concat = node.merge == "concat"
            merged = keras.ops.concatenate(terms, -1) if concat else sum(terms[1:], terms[0])
            values[name] = node.block(merged)
        return values["out"]


def compiled(layer, side):
    inputs = [keras.Input((FRAMES, side, side, channels)) for channels in (3, 2)]
    model = keras.Model(inputs, layer(inputs))
    model.compile(
        keras.optimizers.Adam(3e-3), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    )
    return model


def main(steps=30, side=32, nodes=8):
    keras.utils.set_random_seed(0)
    graph = SkipGraph(inputs=["rgb", "flow"], outputs=["out"], nodes=make_nodes(STAGES[:nodes]))
    model, loop = compiled(graph, side), compiled(PlainLoop(graph), side)

    def step(model, seed=0):
        rgb, flow, labels = make_clips(8, side, seed)
        model.reset_metrics()
        return float(model.train_on_batch([rgb, flow], labels))

    losses = train(lambda seed: step(model, seed), steps)
    gates = {edge: keras.ops.convert_to_numpy(gate) for edge, gate in graph.gates().items()}
    rivals = {"plain loop": lambda: step(loop), "SkipGraph": lambda: step(model)}
    return losses, report(gates, rivals)


if __name__ == "__main__":
    main(**parse_flags(__doc__))
