"""Train a two-stream video graph in torch, and print its memory beside the plain loop's.

    python -m examples.skip_graph_torch

Clips show a square that drifts in one of four directions, which is their class.
"""

import argparse

import torch
from torch import nn

import slimskip
from examples.skip_clips import CLASSES, make_clips
from slimskip.layers.torch import Edge, Node, SkipGraph

STAGES = [(16, 1), (16, 1), (16, 1), (32, 2), (32, 2), (32, 2), (64, 4), (64, 4)]  # width, stride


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


def make_nodes():
    nodes = {
        "n0": Node(Residual(3, STAGES[0][0]), [Edge("rgb")]),
        "n1": Node(Residual(2, STAGES[1][0]), [Edge("flow")]),
    }
    for index, stage in enumerate(STAGES[2:], start=2):
        edges = [Edge(f"n{i}", adapter(STAGES[i], stage), gated=True) for i in range(index)]
        nodes[f"n{index}"] = Node(Residual(stage[0], stage[0]), edges)
    edges = [Edge(f"n{i}", adapter(stage, (16, 4))) for i, stage in enumerate(STAGES)]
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


def main(steps=30, side=32):
    torch.manual_seed(0)
    nodes = make_nodes()
    graph = SkipGraph(inputs=["rgb", "flow"], outputs=["out"], nodes=nodes)
    optimiser = torch.optim.Adam(graph.parameters(), lr=3e-3)

    def backward(model, seed):
        rgb, flow, labels = map(torch.from_numpy, make_clips(8, side, seed))
        logits = model(rgb.movedim(-1, 1).contiguous(), flow.movedim(-1, 1).contiguous())
        loss = nn.functional.cross_entropy(logits, labels)
        loss.backward()
        return loss.item()

    losses = []
    for step in range(steps):
        optimiser.zero_grad()
        losses.append(backward(graph, step))
        optimiser.step()
        if step % 5 == 0 or step == steps - 1:
            print(f"step {step:3d}  loss {losses[-1]:.3f}")

    (source, node), gate = max(graph.gates().items(), key=lambda item: item[1].item())
    print(f"strongest gate: {source} -> {node}, {gate.item():.3f}")
    peaks = {}
    models = {
        "plain loop": lambda *clips: plain_loop(nodes, graph.gates(), *clips),
        "SkipGraph": graph,
    }
    for name, model in models.items():
        peaks[name] = slimskip.profile(lambda model=model: backward(model, 0)).peak_bytes
        print(f"{name:10s}  peak {peaks[name] / 2**20:6.1f} MiB")
    return losses, peaks


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--side", type=int, default=32, help="pixels; a multiple of 4")
    main(**vars(parser.parse_args()))
