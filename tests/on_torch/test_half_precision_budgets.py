"""Budgets hold in half precision, in which a CPU's threads sum in buffers of float32."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import slimskip
from slimskip import convert
from tests.support.comparing import assert_same
from tests.support.on_torch.budgets import least_budget, on_threads
from tests.support.on_torch.skip_models import Apply


class FirstElement(nn.Module):
    def __init__(self, *layers, autocast=False):
        super().__init__()
        self.layers, self.autocast = nn.Sequential(*layers), autocast

    def forward(self, x):
        with torch.autocast("cpu", enabled=self.autocast):
            return self.layers(x).flatten()[0].clone()


class Shift(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(channels, 1, 1))

    def forward(self, x):
        return x + self.bias


def share_of_least_budget(model, x, **options):
    budget = least_budget(model, x, **options)
    lean = convert(model, max_bytes=budget, **options)

    def step():
        result = lean(x)
        result.backward(torch.ones((), dtype=result.dtype).expand_as(result))

    model.zero_grad()
    x.grad = None
    return slimskip.profile(step, warmup=0).peak_bytes / budget


def tracked_input(shape, dtype):
    return torch.randn(shape).to(dtype).requires_grad_()


CONVOLUTIONS = {
    "transposed": (lambda: nn.ConvTranspose1d(3, 8, 3, 2, 1), (2, 3, 64), 16),
    "a few channels": (lambda: nn.Conv3d(3, 3, 5, 2), (2, 3, 12, 12, 12), 32),
    "a strided volume": (lambda: nn.Conv3d(16, 8, 5, 2, 1), (1, 16, 20, 20, 20), 8),
    "pointwise": (lambda: nn.Conv3d(6, 64, 1), (1, 6, 12, 12, 12), 16),
    "a large bias gradient": (lambda: nn.Conv2d(1, 48, 3, 2, 1), (8, 1, 32, 32), 1),
}


@pytest.mark.parametrize("bitwise", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_keeps_to_the_least_budget(name, dtype, bitwise):
    make, shape, threads = CONVOLUTIONS[name]
    with on_threads(threads):
        layer, x = make().to(dtype), tracked_input(shape, dtype)
        assert share_of_least_budget(layer, x, bitwise=bitwise) <= 1


def attend(x):
    return F.scaled_dot_product_attention(x, x, x)


OTHERS = {
    "a small product": (lambda: nn.Linear(256, 48), (8, 256)),
    "a long sum for the weight": (lambda: nn.Linear(64, 1000), (2048, 64)),
    "a batch of products": (lambda: Apply(lambda x: x @ x.mT), (16, 64, 32)),
    "attention": (lambda: Apply(attend), (1, 1, 768, 32)),
    "a bias for each channel": (lambda: Shift(16), (4, 16, 64, 64)),
    "the ties of a maximum": (lambda: Apply(lambda x: x.unfold(1, 4, 1).amax(2)), (2048, 32)),
    "a wide norm": (lambda: nn.LayerNorm(4096), (4, 4096)),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", OTHERS)
def test_other_ops_keep_to_the_least_budget_on_many_threads(name, dtype):
    make, shape = OTHERS[name]
    with on_threads(16):
        model, x = FirstElement(make()).to(dtype), tracked_input(shape, dtype)
        assert share_of_least_budget(model, x, bitwise=True) <= 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_frozen_lstm_keeps_to_the_least_budget(dtype):
    layer = nn.LSTM(256, 256).requires_grad_(False)
    model = FirstElement(layer, Apply(lambda results: results[0])).to(dtype)
    x = tracked_input((8, 1, 256), dtype)
    assert share_of_least_budget(model, x, bitwise=True) <= 1


def test_a_step_under_autocast_keeps_to_the_least_budget_with_the_same_gradients():
    blocks = [(nn.Linear(32, 384), nn.GELU(), nn.Linear(384, 32)) for _ in range(2)]
    model, x = FirstElement(*sum(blocks, ()), autocast=True), torch.randn(2048, 32)
    plain = copy.deepcopy(model)
    with on_threads(16):
        plain(x).backward()
        assert share_of_least_budget(model, x, bitwise=True) <= 1
    assert_same(*([each.grad for each in own.parameters()] for own in (model, plain)), None)
