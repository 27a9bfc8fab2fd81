"""The torch cases of the skip benchmarks."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.compiling import compiled
from benchmarks.skips import STAGES
from slimskip.layers.torch.skip_concat import SkipConcat
from slimskip.layers.torch.skip_graph import Edge, Node, SkipGraph


class Residual(nn.Module):
    """Two 3x3 convolutions with batch norm. If the width changes, the skip starts between them."""

    def __init__(self, in_channels, width):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.Conv2d(wide, width, 3, padding=1, bias=False), nn.BatchNorm2d(width))
            for wide in (in_channels, width)
        )

    def forward(self, x):
        y = self.first(x).relu_()
        return (self.second(y) + (x if x.shape == y.shape else y)).relu_()


def all_to_all(stages, pool):
    def adapter(source, target):
        steps = [nn.Conv2d(source[0], target[0], 1, bias=False), nn.BatchNorm2d(target[0])]
        factor = target[1] // source[1]
        pooling = nn.AvgPool2d if pool == "average" else nn.MaxPool2d
        return nn.Sequential(*steps, *[pooling(factor)] * (factor > 1))

    nodes = {"n0": Node(Residual(5, stages[0][0]), [Edge("x")])}
    for index, stage in enumerate(stages[1:], start=1):
        edges = [Edge(f"n{i}", adapter(stages[i], stage), gated=True) for i in range(index)]
        last = index == len(stages) - 1
        block = Residual(stage[0] * (index if last else 1), stage[0])
        nodes[f"n{index}"] = Node(block, edges, "concat" if last else "sum")
    return nodes


def training_step(module, forward):
    """Gradients are allocated by the warm-up and stay, so a peak is of activations alone."""

    def step():
        module.zero_grad(set_to_none=False)
        forward().square().mean().backward()

    return step


def graph(
    way, pool="average", stages=STAGES, batch=4, side=56, channels_last=False, compiles=False
):
    torch.manual_seed(0)
    nodes = all_to_all(stages, pool)
    model = SkipGraph(["x"], [list(nodes)[-1]], nodes)
    x = torch.randn(batch, 5, side, side)
    if channels_last:
        model, x = (each.to(memory_format=torch.channels_last) for each in (model, x))

    def run_node(node, gates, *sources):
        terms = (
            source if edge.adapter is None else gate * edge.adapter(source)
            for edge, gate, source in zip(node.edges, gates, sources, strict=True)
        )
        return node.block(
            torch.cat(list(terms), 1) if node.merge == "concat" else sum(terms, next(terms))
        )

    def loop(gates):
        values = {"x": x}
        for name, node in nodes.items():
            given = [node, [gates.get((edge.source, name)) for edge in node.edges]]
            given += [values[edge.source] for edge in node.edges]
            stock = way == "checkpoint"
            values[name] = (
                checkpoint(run_node, *given, use_reentrant=False) if stock else run_node(*given)
            )
        return values[name]

    if way in ("loop", "checkpoint"):
        run = compiled(loop) if compiles else loop
        return training_step(model, lambda: run(model.gates()))
    model.mode = way
    return training_step(model, lambda: model(x))


def chain(way, task="forward", side=64):
    """Sixteen convolutions of width 32. The result is [8, 512, side, side]."""
    torch.manual_seed(0)
    convolutions = [nn.Conv2d(32, 32, 3, padding=1) for _ in range(16)]
    model = SkipConcat(convolutions, connect="chain", keep_input=False)
    x = torch.randn(8, 32, side, side)

    def pairwise():
        result = last = convolutions[0](x)
        for convolution in convolutions[1:]:
            last = convolution(last)
            result = torch.cat([result, last], 1)
        return result

    def one_cat():
        outputs = [x]
        for convolution in convolutions:
            outputs.append(convolution(outputs[-1]))
        return torch.cat(outputs[1:], 1)

    forward = {"pairwise": pairwise, "one cat": one_cat, "lean": lambda: model(x)}[way]
    return forward if task == "forward" else lambda: forward().sum().backward()


def branches(order, side=64):
    """Inference on 16 branches, each wide and then narrow. "best" is ordered by hand."""
    torch.manual_seed(0)
    wide = {f"wide{i}": Node(nn.Conv2d(8, 64 + 8 * i, 1), [Edge("x")]) for i in range(16)}
    slim = {f"slim{i}": Node(nn.Conv2d(64 + 8 * i, 8, 1), [Edge(f"wide{i}")]) for i in range(16)}
    nodes = wide | slim
    if order == "best":  # one branch at a time, the widest while nothing else is alive
        names = [f"{kind}{i}" for i in reversed(range(16)) for kind in ("wide", "slim")]
        nodes, order = {name: nodes[name] for name in names}, "declared"
    nodes["out"] = Node(None, [Edge(name) for name in slim])
    model = SkipGraph(["x"], ["out"], nodes, order=order).eval()
    x = torch.randn(8, 8, side, side)
    return torch.no_grad()(lambda: model(x))
