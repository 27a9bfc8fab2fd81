"""Small modules and comparisons that the skip tests share."""

import copy

import torch
from torch import nn

from slimskip.layers.torch.skip_graph import Edge, Node, SkipGraph
from tests.reference.skips import random_graph
from tests.support.comparing import assert_same

MODES = ("lean", "fast", "plain")


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)

    def forward(self, x):
        x += self.norm(self.conv(x.clone()))  # writes into its input
        return x.relu_()


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def make_adapter(kind, widths, pool):
    conv, norm = nn.Conv2d(*widths, 1), nn.BatchNorm2d(widths[1])
    average = nn.AvgPool2d(pool) if pool > 1 else nn.Identity()
    steps = {
        "fold without norm": [conv, average],
        "pool first": [average, conv, norm],
        "max": [conv, norm, nn.MaxPool2d(pool)],
        "dropout": [conv, nn.Dropout(0.3), norm, average],
        "in place": [nn.ReLU(inplace=True), conv, average],
    }.get(kind, [conv, norm, average])
    return frozen(nn.Sequential(*steps)) if kind == "frozen" else nn.Sequential(*steps)


def frozen(module):
    return module.requires_grad_(False).eval()


def make_block(kind, width, shared):
    conv = nn.Conv2d(width, width, 3, padding=1)
    return {
        "none": lambda: None,
        "residual": lambda: Residual(width),
        "dropout": lambda: nn.Sequential(nn.Dropout(0.4), conv, nn.Tanh()),
        "in place": lambda: nn.Sequential(nn.LeakyReLU(0.1, inplace=True), conv),
        "frozen": lambda: frozen(Residual(width)),
        "shared": lambda: shared.setdefault(width, Residual(width)),
    }[kind]()


def random_nodes(seed):
    torch.manual_seed(seed)
    described, outputs = random_graph(seed)
    shared = {}
    nodes = {
        node["name"]: Node(
            make_block(node["block"], node["width"], shared),
            [
                Edge(
                    e["source"],
                    e["kind"] and make_adapter(e["kind"], e["widths"], e["pool"]),
                    e["gated"],
                )
                for e in node["edges"]
            ],
            node["merge"],
        )
        for node in described
    }
    return nodes, outputs


def small_graph(mode="lean", dropout=0.3):
    """Every kind of path: folded, general and identity edges, a sum and a concatenation."""
    torch.manual_seed(0)
    nodes = {
        "a": Node(Residual(3), [Edge("x")]),
        "b": Node(
            nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.Dropout(dropout)),
            [Edge("x", gated=True), Edge("a", make_adapter("fold", (3, 3), 1), gated=True)],
        ),
        "out": Node(
            Residual(4),
            [
                Edge("a", make_adapter("max", (3, 2), 2), gated=True),
                Edge("b", make_adapter("fold", (3, 2), 2)),
            ],
            "concat",
        ),
    }
    return shaken(SkipGraph(["x"], ["out"], nodes, mode=mode))


def shaken(module):
    """In float64, with no weight or statistic at its trivial starting value."""
    module.double()
    with torch.no_grad():
        for tensor in (*module.parameters(), *module.buffers()):
            if tensor.is_floating_point():
                tensor += torch.rand_like(tensor) / 2
    return module


def image(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape or (2, 3, 4, 4), dtype=torch.float64, generator=generator)


def loss_of(outputs):
    outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
    return sum((out * image(*out.shape, seed=7).to(out.dtype)).sum() for out in outputs)


def observe(module, call, *inputs):
    """Outputs, gradients, buffers and the next random number after one step."""
    inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
    torch.manual_seed(1)
    outputs = call(*inputs)
    loss = loss_of(outputs)
    if loss.requires_grad:
        loss.backward()
    return {
        "inputs": [x.detach() for x in inputs],
        "outputs": list(outputs) if isinstance(outputs, list | tuple) else [outputs],
        "input gradients": [x.grad for x in inputs],
        "gradients": {name: weight.grad for name, weight in module.named_parameters()},
        "buffers": dict(module.named_buffers()),
        "next draw": torch.rand(1),
    }


def assert_like_plain(layer, x, call=lambda layer, x: layer(x), tolerance=1e-9):
    plain = copy.deepcopy(layer)
    plain.mode = "plain"
    expected = observe(plain, lambda x: call(plain, x), x)
    assert_same(observe(layer, lambda x: call(layer, x), x), expected, tolerance)


class Apply(nn.Module):
    def __init__(self, function, *children):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(children)

    def forward(self, x):
        return self.function(x, *self.parts)
