"""Every path that reads a batch norm updates its statistics as the norm itself would."""

import copy

import pytest
import torch
from torch import nn
from torchvision.models.densenet import _DenseBlock

import slimskip
from slimskip.layers.torch import DenseBlock, SkipSum
from tests.support.comparing import assert_same


def amplifier():
    convolution = nn.Conv2d(2, 2, 1, bias=False)
    convolution.weight.data = torch.eye(2)[:, :, None, None]
    return [convolution, nn.BatchNorm2d(2)]


def in_both_modes(layer):
    plain = copy.deepcopy(layer)
    plain.mode = "plain"
    return layer, plain


def stem():
    plain = nn.Sequential(*amplifier(), nn.ReLU(), _DenseBlock(1, 2, 1, 2, 0.0))
    lean = slimskip.convert(copy.deepcopy(plain))
    assert slimskip.conversion.report(lean).findings[0].path == "grouped"
    return lean, plain


PAIRS = {
    "dense": lambda: in_both_modes(DenseBlock(2, 1, 2)),
    "folded": lambda: in_both_modes(SkipSum([nn.Sequential(*amplifier())], gate=None)),
    "stem": stem,
}


def first_norm(model):
    return next(each for each in model.modules() if isinstance(each, nn.BatchNorm2d))


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize(
    ("dtype", "momentum", "scale", "tolerance"),
    [
        (torch.float16, 0.1, 300, 4e-3),  # the batch's variance is beyond float16
        (torch.float64, 0.3, 1, 1e-12),
        (torch.float64, None, 1, 1e-12),
    ],
)
def test_running_statistics_match_the_norms_own(name, dtype, momentum, scale, tolerance):
    torch.manual_seed(0)
    models = [model.to(dtype) for model in PAIRS[name]()]
    batches = [(torch.randn(4, 2, 8, 8) * each).to(dtype) for each in (scale, 1)]
    for model in models:
        first_norm(model).momentum = momentum
        for x in batches:
            model(x)
    lean, plain = (dict(first_norm(model).named_buffers()) for model in models)
    assert plain["running_var"].isfinite().all()
    assert_same(lean, plain, tolerance)
