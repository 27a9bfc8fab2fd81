"""Budgets hold where oneDNN has no direct routine, and takes large buffers for each thread."""

import copy

import pytest
import torch
from torch import nn

import slimskip
from slimskip import BudgetError, convert
from slimskip.conversion import report
from slimskip.conversion.torch.slabs import training
from slimskip.layers.torch import DenseBlock
from tests.support.on_torch.budgets import least_budget, on_threads


@pytest.fixture(params=[1, 4])
def threads(request):
    with on_threads(request.param):
        yield


def peak(model, x):
    model.zero_grad()
    return slimskip.profile(lambda: model(x).square().mean().backward()).peak_bytes


LAYERS = {
    "an image under the kernel": (lambda: nn.Conv2d(256, 256, 3, padding=1), (4, 256, 2, 2)),
    "the same, with a miniature": (lambda: nn.Conv2d(96, 36, 3, padding=2), (16, 96, 2, 2)),
    "a padded volume": (lambda: nn.Conv3d(128, 128, 3, padding=1), (2, 128, 4, 4, 4)),
    "a volume padded past half": (lambda: nn.Conv3d(128, 128, 3, padding=2), (2, 128, 4, 4, 4)),
    "padding past the window": (lambda: nn.Conv2d(256, 256, 3, padding=3), (2, 256, 4, 4)),
    "half a block of channels": (lambda: nn.Conv3d(8, 64, 7, padding=3), (2, 8, 8, 8, 8)),
    "the same, on a tiny image": (lambda: nn.ConvTranspose2d(256, 8, 7, padding=3), (2, 256, 2, 2)),
    "a last layer": (lambda: nn.ConvTranspose3d(256, 3, 7, padding=3), (1, 256, 8, 8, 8)),
    "a tiny first layer": (lambda: nn.ConvTranspose1d(12, 6, 3, 2, 1), (4, 12, 4)),
    "odd groups": (lambda: nn.Conv2d(200, 200, 5, padding=2, groups=2), (2, 200, 8, 8)),
    "a wide window": (lambda: nn.Conv1d(96, 96, 15, padding=7), (2, 96, 32)),
    "transposed": (lambda: nn.ConvTranspose2d(192, 192, 3, padding=1), (2, 192, 2, 2)),
    "a dense block": (lambda: DenseBlock(64, 3, 32, spatial_dims=3), (2, 64, 6, 6, 6)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_least_budget_holds(name, threads):
    make, shape = LAYERS[name]
    model, x = make(), torch.randn(shape)
    budget = least_budget(model, x, bitwise=True)
    assert peak(convert(model, max_bytes=budget, bitwise=True), x) <= budget


@pytest.mark.parametrize("threads", [16], indirect=True)
@pytest.mark.parametrize("bitwise", [True, False])
def test_each_thread_may_copy_a_sample_to_undo_a_stride(bitwise, threads):
    model, x = nn.ConvTranspose3d(64, 6, 4, 2, 1), torch.randn(1, 64, 12, 12, 12)
    budget = least_budget(model, x, bitwise=bitwise)
    assert peak(convert(model, max_bytes=budget, bitwise=bitwise), x) <= budget


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.ConvTranspose2d(4, 1, 3, 2, 1), (1, 4, 2, 2)),
        (nn.Conv2d(12, 1, 3, 2, 1), (2, 12, 8, 8)),
        (nn.Conv1d(3, 4, 4, 2, 2, dilation=2), (2, 3, 32)),
        (nn.Conv2d(64, 64, 5, 2, 1, groups=4), (4, 64, 4, 4)),
        (nn.Conv3d(1, 128, 7, 2, 3), (4, 1, 8, 8, 8)),
    ],
    ids=str,
)
def test_a_small_image_with_a_gradient_keeps_to_the_least_budget(layer, shape, threads):
    x = torch.randn(shape, requires_grad=True)
    budget = least_budget(layer, x)
    assert peak(convert(layer, max_bytes=budget), x) <= budget


@pytest.mark.parametrize("threads", [16], indirect=True)
def test_the_try_at_recomputing_stops_before_the_buffers_of_many_threads(threads):
    layer, x = nn.ConvTranspose2d(8, 12, 7, 2, dilation=2), torch.randn(2, 8, 32, 32)
    budget = least_budget(layer, x)
    assert peak(convert(layer, max_bytes=budget), x) <= budget < peak(layer, x)


@pytest.mark.parametrize("name", ["an image under the kernel", "a padded volume"])
def test_no_buffers_are_counted_where_this_cpu_has_a_direct_routine(name, threads):
    make, shape = LAYERS[name]
    model, x = make(), torch.randn(shape)
    assert least_budget(model, x, bitwise=True) < 2.2 * peak(model, x)


@pytest.mark.parametrize("is_whole", [True, False])
def test_the_least_budget_holds_in_a_compiled_graph(is_whole, threads):
    make, shape = LAYERS["an image under the kernel"]
    x = torch.randn(shape)

    def under(budget):
        torch.compiler.reset()
        model = nn.Sequential(nn.Sequential(make(), nn.Tanh()), nn.Tanh())
        lean = convert(model, max_bytes=budget)
        (lean if is_whole else lean[0]).compile(backend="aot_eager")
        return lean

    with pytest.raises(BudgetError) as refusal:
        under(1)(x)
    lean = under(refusal.value.least_bytes)
    assert max(peak(lean, x) for _ in range(2)) <= refusal.value.least_bytes


def volume_network():
    torch.manual_seed(0)
    first, second = nn.Conv3d(1, 32, 3, padding=1), nn.Conv3d(32, 32, 3, padding=1)
    model = nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), nn.Conv3d(32, 1, 1))
    return model, torch.randn(2, 1, 24, 16, 16)


def test_slabs_of_a_padded_volume_keep_to_the_budget(threads):
    model, x = volume_network()
    reference, budget = copy.deepcopy(model).double(), least_budget(model, x)
    lean = convert(model, max_bytes=budget)
    assert peak(lean, x) <= budget and report(lean).plan.slabs
    reference(x.double()).square().mean().backward()
    for found, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert (found.grad - expected.grad).norm() < 1e-4 * expected.grad.norm()


def test_a_budget_that_slabs_meet_is_accepted_however_little_they_save(monkeypatch):
    model, x = volume_network()
    budget = least_budget(model, x)
    monkeypatch.setattr(training, "LEAST_SAVING", 0.99)
    assert peak(convert(model, max_bytes=budget), x) <= budget
