"""Programs with skips, drawn at random from ops that take scratch memory in many ways."""

import random

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 16

# Each takes two earlier values and a linear layer, and gives a value of the same shape.
STEPS = [
    lambda x, y, layer: F.gelu(layer(x)) + y,
    lambda x, y, layer: F.dropout(layer(x).relu_(), 0.1),
    lambda x, y, layer: F.layer_norm(x + y, (WIDTH,), layer.bias),
    lambda x, y, layer: torch.cat([x, y], 1).softmax(1)[:, ::2] * layer.bias,
    lambda x, y, layer: layer(x).erf() * y.sinc(),
    lambda x, y, layer: torch.fft.irfft(torch.fft.rfft(x, 32) * torch.fft.rfft(y, 32))[:, :WIDTH],
    lambda x, y, layer: layer(x).logcumsumexp(1),
    lambda x, y, layer: (x[:, :, None] * layer(y)[:, None, :4]).mean(2),
    lambda x, y, layer: layer(x)[:, :, None].expand(-1, -1, 8).mean(2).tanh(),
    lambda x, y, layer: F.bilinear(x, y, layer.weight.expand(WIDTH, -1, -1)).tanh(),
    lambda x, y, layer: F.normalize(layer(x)) / (1 + y.square()),
    lambda x, y, layer: layer(x).sort(1)[0].where(y > 0, y),
    lambda x, y, layer: x.scatter_reduce(1, y.argsort(1), layer(y), "amax"),
    lambda x, y, layer: F.scaled_dot_product_attention(
        *(each.reshape(-1, 2, 32, WIDTH) for each in (layer(x), y, y)), dropout_p=0.1
    ).reshape(x.shape),
    lambda x, y, layer: F.conv1d(x.T[None], layer.weight[:, :, None])[0].T + y,
    lambda x, y, layer: layer(x).bfloat16().sigmoid() * y,
    lambda x, y, layer: F.pad(layer(x), (3, 0)).unfold(1, 4, 1).amax(2),
    lambda x, y, layer: torch.linalg.inv(
        layer(x).tanh().view(-1, WIDTH, WIDTH) + 20 * torch.eye(WIDTH)
    ).reshape(x.shape),
]


class RandomProgram(nn.Module):
    """Its input has `WIDTH` columns, and a multiple of 64 rows."""

    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        torch.manual_seed(seed)
        kinds = [*STEPS[:3], *rng.sample(STEPS[3:], 2)]
        self.steps = [(rng.choice(kinds), rng.randint(1, 3)) for _ in range(rng.randint(5, 9))]
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in self.steps)

    def forward(self, x):
        values = [x] * 3
        for (step, back), layer in zip(self.steps, self.layers, strict=True):
            values = [*values[1:], step(values[-1], values[-back], layer)]
        return values[-1].square().mean()
