"""Budgets near plain code's peak, which need each op's scratch as the allocator counts it."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import slimskip
from slimskip import convert
from slimskip.backends.torch import internals
from slimskip.backends.torch.ops import measuring
from slimskip.backends.torch.replay import prices
from slimskip.conversion import report
from slimskip.layers.torch import LinearCrossEntropy
from tests.support.comparing import assert_same
from tests.support.on_torch.budgets import least_budget
from tests.support.on_torch.skip_models import Apply


def between_products(function):
    return nn.Sequential(nn.Linear(8, 64), Apply(function), nn.Linear(64, 2)), (1024, 8)


def classifier(*layers, shape):
    features = nn.Sequential(*layers, nn.Flatten())
    return features.append(nn.Linear(features(torch.zeros(shape)).shape[1], 2)), shape


SHALLOW = {
    "LeNet": lambda: classifier(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.MaxPool2d(2)),
        shape=(32, 1, 28, 28),
    ),
    "two volumes": lambda: classifier(
        nn.Conv3d(1, 4, 3, padding=1), nn.ReLU(), nn.MaxPool3d(8), shape=(2, 1, 32, 32, 32)
    ),
    "sort": lambda: between_products(lambda x: x.sort().values),
    "FFT": lambda: between_products(lambda x: torch.fft.irfft(torch.fft.rfft(x) / 2)),
    "erf": lambda: between_products(lambda x: F.normalize(x).erf()),
}


def peak(model, x):
    model.zero_grad()
    return slimskip.profile(lambda: model(x).sum().backward()).peak_bytes


@pytest.mark.parametrize("name", SHALLOW)
def test_a_budget_that_plain_code_meets_is_accepted_and_repeats_nothing(name):
    torch.manual_seed(0)
    model, shape = SHALLOW[name]()
    x = torch.randn(shape)
    budget = int(1.1 * peak(model, x))
    expected = [each.grad for each in model.parameters()]
    lean, state = convert(model, max_bytes=budget), torch.get_rng_state()
    assert max(peak(lean, x) for _ in range(2)) <= budget
    assert report(lean).plan.recomputed == 0 and torch.equal(torch.get_rng_state(), state)
    assert_same([each.grad for each in model.parameters()], expected, None)


class WithChunkedHead(nn.Module):
    def __init__(self, cap=None, mode="lean", dtype=None, **options):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64))
        self.head = LinearCrossEntropy(nn.Linear(64, 8000), mode, logit_soft_cap=cap)
        self.dtype, self.options = dtype, options

    def forward(self, x):
        with torch.autocast("cpu", self.dtype, enabled=self.dtype is not None):
            result = self.head(self.trunk(x), torch.arange(len(x)), **self.options)
        return result if result.ndim < 2 else result[:, 0].sum()


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({}, 1.2),
        ({"mode": "fast", "label_smoothing": 0.1}, 1.2),
        ({"cap": 5.0}, 1.2),
        ({"reduction": "none"}, 1.2),
        ({"returns": "log_probs"}, 1.6),
        ({"dtype": torch.bfloat16}, 1.4),
    ],
    ids=str,
)
def test_a_chunked_head_needs_a_budget_near_its_peak(options, most):
    torch.manual_seed(0)
    model, x = WithChunkedHead(**options), torch.randn(600, 8)
    plain, budget = peak(model, x), least_budget(model, x, bitwise=True)
    expected = [each.grad for each in model.parameters()]
    lean = convert(model, max_bytes=budget)
    for_threads = (torch.get_num_threads() - 1) * 2**18
    assert max(peak(lean, x) for _ in range(3)) <= budget <= most * plain + for_threads
    assert_same([each.grad for each in model.parameters()], expected, None)


STRIDED = {
    "a transpose": lambda y: y.transpose(1, 3).relu().mean(1),
    "a transpose after an activation": lambda y: (2 * y).transpose(1, 3).contiguous().mean(1),
    "a concatenation": lambda y: torch.cat([y, y.detach()[:, :1]], 1).mean(1),
}


@pytest.mark.parametrize("name", STRIDED)
def test_the_least_budget_allows_for_the_copy_of_a_strided_gradient(name):
    model, x = nn.Sequential(nn.Conv2d(1, 16, 3), Apply(STRIDED[name])), torch.randn(16, 1, 32, 32)
    budget = least_budget(model, x, bitwise=True)
    assert peak(convert(model, max_bytes=budget, bitwise=True), x) <= budget


def pick_from_volumes(x):
    volumes = x.view(4, 4, 4, 16, 64).half()
    return volumes[volumes > -9].view_as(x).float()


def fill_volumes(x):
    volumes = x.view(4, 4, 4, 16, 64).half()
    volumes[volumes > -9] = volumes.flatten() * 2
    return volumes.view_as(x).float()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.relu().cumprod(1),
        lambda x: x[x > -9].view_as(x),
        lambda x: x * torch.isin(x.detach(), x.detach()[:16]),
        pick_from_volumes,
        fill_volumes,
    ],
)
def test_an_op_whose_scratch_depends_on_its_data_keeps_its_allowance(function, monkeypatch):
    model, shape = between_products(function)
    x = torch.randn(shape)
    budget = least_budget(model, x, bitwise=True)
    monkeypatch.setattr(measuring, "_measured", lambda *_: None)
    monkeypatch.setattr(prices, "_known", {})
    assert least_budget(model, x, bitwise=True) == budget
    assert peak(convert(model, max_bytes=budget), x) <= budget


def test_no_miniature_has_the_even_sides_at_which_onednn_corrupts_memory(monkeypatch):
    shapes = []
    monkeypatch.setattr(measuring, "_run", lambda call: shapes.append(call.blanks[0].shape))
    for batch in (2, 32):
        x = torch.randn(batch, 8, 63, 63).contiguous(memory_format=torch.channels_last)
        least_budget(nn.Conv2d(8, 16, 1, 2), x, bitwise=True)
    assert {shape[2:] for shape in shapes} == {(63, 63)}


def test_without_the_profiler_the_allowance_stays(monkeypatch):
    model, _ = SHALLOW["sort"]()
    measured = least_budget(model, torch.randn(1000, 8), bitwise=True)
    monkeypatch.setattr(internals._start_profiler, "found", None)
    assert least_budget(model, torch.randn(998, 8), bitwise=True) > 3 * measured


def test_a_miniature_takes_little_however_large_the_op(monkeypatch):
    runs, run = [], measuring._run
    monkeypatch.setattr(measuring, "_run", lambda call: runs.append(run(call)) or runs[-1])
    least_budget(nn.Sequential(nn.Conv2d(1, 8, 3), Apply(torch.erf)), torch.randn(8, 1, 300, 300))
    taken = [sum(x for changes in each.changes[:2] for x in changes if x > 0) for each in runs]
    assert len(runs) == 4 and max(taken) < 8 * 8 * 298 * 298 * 4
