"""A naive float64 adapter, and seeded descriptions of random graphs."""

import random

import numpy as np


def adapter(x, matrix, bias, gamma, beta, epsilon, pool):
    """1x1 convolution, training-mode batch norm and average pool of x [N, H, W, C], in that order.

    Returns the result, and the mean and biased variance that the norm saw.
    """
    y = np.asarray(x, np.float64) @ np.asarray(matrix, np.float64).T + bias
    mean, variance = y.mean((0, 1, 2)), y.var((0, 1, 2))
    y = (y - mean) / np.sqrt(variance + epsilon) * gamma + beta
    n, h, w, c = y.shape
    y = y[:, : h // pool * pool, : w // pool * pool]
    return y.reshape(n, h // pool, pool, w // pool, pool, c).mean((2, 4)), mean, variance


BLOCKS = ("none", "residual", "dropout", "in place", "frozen", "shared")
ADAPTERS = ("fold", "fold without norm", "pool first", "max", "dropout", "in place", "frozen")


def random_graph(seed, most_nodes=6):
    """Nodes in a valid order, as dicts. Inputs are "x" and "y", of width 3 and side 4."""
    draw = random.Random(seed)
    shapes = {"x": (3, 4), "y": (3, 4)}
    nodes = []
    for index in range(draw.randint(2, most_nodes)):
        sources = draw.sample(sorted(shapes), draw.randint(1, min(3, len(shapes))))
        side = min(draw.choice((4, 4, 2)), *(shapes[source][1] for source in sources))
        merge, width = draw.choice(("sum", "sum", "concat")), draw.choice((2, 3, 3))
        edges = []
        for source in sources:
            fits = shapes[source] == (width, side)
            edges.append(
                {
                    "source": source,
                    "kind": None if fits and draw.random() < 0.6 else draw.choice(ADAPTERS),
                    "widths": (shapes[source][0], width),
                    "pool": shapes[source][1] // side,
                    "gated": draw.random() < 0.6,
                }
            )
        width *= len(edges) if merge == "concat" else 1
        shapes[f"n{index}"] = (width, side)
        block = draw.choice(BLOCKS)
        nodes.append(
            {"name": f"n{index}", "block": block, "width": width, "merge": merge, "edges": edges}
        )
    outputs = [nodes[-1]["name"], *(n["name"] for n in nodes[:-1] if draw.random() < 0.3)]
    return nodes, outputs


def plain_loop(nodes, outputs, inputs, gates, call, concatenate):
    """The loop that users write. `nodes` maps names to objects with block, edges and merge."""
    values = dict(inputs)
    for name, node in nodes.items():
        terms = []
        for edge in node.edges:
            term = values[edge.source]
            term = term if edge.adapter is None else call(edge.adapter, term)
            terms.append(term * gates[edge.source, name] if (edge.source, name) in gates else term)
        merged = concatenate(terms) if node.merge == "concat" else sum(terms[1:], terms[0])
        values[name] = merged if node.block is None else call(node.block, merged)
    return [values[name] for name in outputs]


def plain_concat(layers, x, connect, keep_input, new_first, call, concatenate):
    """Pair by pair, as the models that use it are written."""
    everything, result, last = x, x if keep_input else None, x
    for layer in layers:
        last = call(layer, everything if connect == "dense" else last)
        step = -1 if new_first else 1
        everything = concatenate([everything, last][::step])
        result = last if result is None else concatenate([result, last][::step])
    return result
