"""Train a two-stream video graph in torch, and print its memory beside the plain loop's.

    python -m examples.skip_graph_torch

Clips show a square that drifts in one of four directions, which is their class.
"""

import torch
from skip_clips import CLASSES, STAGES, make_clips, parse_flags, report, train
from torch import nn

from slimskip.layers.torch import Edge, Node, SkipGraph


class Residual(nn.Module):
    def __init__(self, in_channels, width):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv3d(in_channels, width, (1, 3, 3), padding="same", bias=False),
            nn.BatchNorm3d(width),
            nn.ReLU(inplace=True),
            nn.Conv3d(width, width, (3, 1, 1), padding="same", bias=False),
            nn.BatchNorm3d(width),
        )
        self.shortcut = nn.Identity() if in_channels == width else nn.Conv3d(in_channels, width, 1)

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu()


def adapter(source, target):
    pool = target[1] // source[1]
    return nn.Sequential(
        nn.Conv3d(source[0], target[0], 1, bias=False),
        nn.BatchNorm3d(target[0]),
        nn.AvgPool3d((1, pool, pool)) if pool > 1 else nn.Identity(),
    )


def make_nodes(stages):
    nodes = {
        "n0": Node(Residual(3, stages[0][0]), [Edge("rgb")]),
        "n1": Node(Residual(2, stages[1][0]), [Edge("flow")]),
    }
    for index, stage in enumerate(stages[2:], start=2):
        edges = [Edge(f"n{i}", adapter(stages[i], stage), gated=True) for i in range(index)]
        nodes[f"n{index}"] = Node(Residual(stage[0], stage[0]), edges)
    edges = [Edge(f"n{i}", adapter(stage, (16, 4))) for i, stage in enumerate(stages)]
    head = [nn.ReLU(), nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(16 * len(edges), CLASSES)]
    nodes["out"] = Node(nn.Sequential(*head), edges, merge="concat")
    return nodes


def plain_loop(nodes, gates, rgb, flow):
    """What the graph replaces."""
    values = {"rgb": rgb, "flow": flow}
    for name, node in nodes.items():
        terms = []
        for edge in node.edges:
            term = values[edge.source]
            term = term if edge.adapter is None else edge.adapter(term)
            terms.append(gates[edge.source, name] * term if edge.gated else term)
        merged = torch.cat(terms, 1) if node.merge == "concat" else sum(terms[1:], terms[0])
        values[name] = node.block(merged)
    return values["out"]


def main(steps=30, side=32, nodes=8):
    torch.manual_seed(0)
    parts = make_nodes(STAGES[:nodes])
    graph = SkipGraph(inputs=["rgb", "flow"], outputs=["out"], nodes=parts)
    optimiser = torch.optim.Adam(graph.parameters(), lr=3e-3)

    def loop(rgb, flow):
        return plain_loop(parts, graph.gates(), rgb, flow)

    def step(model, seed=0):
        rgb, flow, labels = map(torch.from_numpy, make_clips(8, side, seed))
        logits = model(rgb.movedim(-1, 1).contiguous(), flow.movedim(-1, 1).contiguous())
        loss = nn.functional.cross_entropy(logits, labels)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.item()

    losses = train(lambda seed: step(graph, seed), steps)
    gates = {edge: gate.item() for edge, gate in graph.gates().items()}
    rivals = {"plain loop": lambda: step(loop), "SkipGraph": lambda: step(graph)}
    return losses, report(gates, rivals)


if __name__ == "__main__":
    main(**parse_flags(__doc__))
