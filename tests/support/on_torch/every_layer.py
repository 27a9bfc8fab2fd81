"""One small model round each layer of the library, all from [batch, 4, 6, 6] to one tensor."""

import torch
from torch import nn

import slimskip
from slimskip.layers import torch as slim
from tests.support.on_torch.dense_tools import randomise


def unit(channels, out=4, dropout=0.0):
    layers = [nn.Conv2d(channels, out, 3, padding=1), nn.BatchNorm2d(out), nn.ReLU()]
    return nn.Sequential(*layers, *([nn.Dropout(dropout)] if dropout else []))


class Step(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embed, self.mix = nn.Embedding(7, 4), nn.Linear(4, 4)
        self.dropout = nn.Dropout(dropout)

    def forward(self, token, state, context):
        state = torch.tanh(self.mix(self.dropout(self.embed(token) + state + context)))
        return state, state


class Decoding(nn.Module):
    def __init__(self, dropout, mode):
        super().__init__()
        self.decoder = slim.Decoder(Step(dropout), nn.Linear(4, 7), mode=mode)
        self.register_buffer("tokens", torch.arange(6))

    def forward(self, x):
        tokens = self.tokens.expand(x.shape[0], -1)
        state, context = x.mean((2, 3)), x[:, :, 0, 0]
        return self.decoder(tokens[:, :-1], state, context, targets=tokens[:, 1:], reduction="none")


class Buffering(nn.Module):
    def __init__(self, dropout, mode):
        super().__init__()
        self.mode, self.mix = mode, nn.Linear(4, 4)

    def forward(self, x):
        buffer, state = slim.StepBuffer(3, mode=self.mode), x.mean((2, 3))
        for step in range(3):
            state = torch.tanh(self.mix(state))
            buffer = buffer.write(step, state)
        return buffer.stack()


def graph(dropout, mode):
    folded = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.AvgPool2d(2))
    general = nn.Sequential(unit(4), nn.MaxPool2d(2))
    nodes = {
        "a": slim.Node(unit(4, 4, dropout), [slim.Edge("x")]),
        "b": slim.Node(
            unit(4), [slim.Edge("x", general, gated=True), slim.Edge("a", folded, gated=True)]
        ),
        "out": slim.Node(
            unit(8), [slim.Edge("a", nn.AvgPool2d(2)), slim.Edge("b")], merge="concat"
        ),
    }
    return slim.SkipGraph(["x"], ["out"], nodes, mode=mode)


BUILDERS = {
    "DenseBlock": lambda p, mode: slim.DenseBlock(4, 2, 3, dropout=p, bias=True, mode=mode),
    "Transition": lambda p, mode: slim.Transition(4, 3, mode=mode),
    "SkipConcat": lambda p, mode: slim.SkipConcat([unit(4, 2, p), unit(6, 3)], mode=mode),
    "SkipSum": lambda p, mode: slim.SkipSum([unit(4, 4, p), None, unit(4)], mode=mode),
    "SkipGraph": graph,
    "StepBuffer": Buffering,
    "Decoder": Decoding,
}


class Residual(nn.Module):
    """An ordinary model, for which no rule exists."""

    def __init__(self, dropout):
        super().__init__()
        self.units = nn.ModuleList(unit(4, 4, dropout) for _ in range(6))
        self.last = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Tanh(), unit(4))

    def forward(self, x):
        for each in self.units:
            x = each(x).add(x).mul_(0.5)
        return self.last(x)


MODELS = BUILDERS | {
    "converted": lambda p, mode: slimskip.convert(Residual(p), mode),
    "converted layers": lambda p, mode: slimskip.convert(
        nn.Sequential(
            graph(p, mode),
            slim.DenseBlock(4, 2, 3, mode=mode),
            slim.Transition(10, 4, mode=mode),
            unit(4),
        ),
        mode,
    ),
}
# These inputs are so small that dense layers would take only the path for small ones.
NAMES = [
    *MODELS,
    *(f"{x}:{path}" for x in ("DenseBlock", "Transition") for path in ("chunked", "whole")),
]


def build(name, mode="lean", dropout=0.25, dtype=torch.float64):
    torch.manual_seed(0)
    return randomise(MODELS[name](dropout, mode).to(dtype))


def features(seed=0, dtype=torch.float64):
    return torch.randn(3, 4, 6, 6, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def inner_layer(model):
    """A convolution or linear layer that the lean path might otherwise never call."""
    found = [each for each in model.modules() if isinstance(each, nn.Conv2d | nn.Linear)]
    pointwise = [each for each in found if getattr(each, "kernel_size", None) == (1, 1)]
    return (pointwise or found)[-1]
