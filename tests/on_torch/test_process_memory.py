"""The whole process on a CPU, with the allocator as it ships."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch import nn

import slimskip
from slimskip.backends import allocator
from slimskip.backends.torch import internals
from slimskip.layers.torch import DenseBlock
from tests.support.process_growth import growth, needs_glibc

MIB = 2**20
STEP = """
import torch, slimskip
from torch import nn

torch.set_num_threads(1)
{model}
slimskip.convert(model, max_bytes={budget} << 20)(x[..., :8, :]).sum().backward()  # the imports
lean = slimskip.convert(model, max_bytes={budget} << 20)

def step():
    lean(x).sum().backward()
"""
LAYERS = """
unit = lambda: nn.Sequential(nn.Linear(48, 48), nn.LayerNorm(48), nn.SiLU())
model, x = nn.Sequential(*(unit() for _ in range(10))), torch.randn(40_000, 48)
"""
VOLUME = """
unit = lambda n: nn.Sequential(nn.Conv3d(n, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.ReLU())
model = nn.Sequential(unit(1), unit(16), unit(16), nn.Conv3d(16, 2, 1))
x = torch.randn(1, 1, 64, 64, 64)
try:
    slimskip.convert(model, max_bytes=1)(x[..., :8, :])  # and those of slabs
except slimskip.BudgetError:
    pass
"""


@needs_glibc
@pytest.mark.parametrize("model", [LAYERS, VOLUME], ids=["recomputing", "slabs"])
@pytest.mark.slow
def test_a_budget_of_80_mib_grows_the_process_by_at_most_100(model):
    assert 40 * MIB < growth(STEP.format(model=model, budget=80)) <= 100 * MIB


@pytest.mark.slow
def test_an_uncompiled_step_loads_no_more_of_the_compiler():
    """Libraries such as timm load the tracer. The rest would grow the process by 20 MiB."""
    script = f"""
import sys, torch._dynamo, slimskip
from torch import nn
{LAYERS}
loaded = set(sys.modules)
slimskip.convert(model)(x).sum().backward()
print(*set(sys.modules) - loaded)
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "slimskip.backends.torch.compiled.internals" in loaded
    assert not {"torch._functorch.partitioners", "torch._inductor.lowering"}.intersection(loaded)


def test_the_allocator_is_touched_only_by_a_step_that_saves_on_a_cpu(monkeypatch):
    monkeypatch.setattr(allocator, "_stock_glibc", asked := mock.Mock(return_value=None))
    monkeypatch.setattr(allocator._trimmer, "_unchecked", 0)

    def model():
        return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(16)))

    lean, x = slimskip.convert(model()), torch.randn(1 << 15, 8)
    with torch.no_grad():
        lean(x)
    slimskip.convert(model(), "plain")(x).sum().backward()
    DenseBlock(8, 2, 4, mode="plain")(x.view(-1, 8, 8, 8)).sum().backward()
    with internals.fake_mode():
        slimskip.convert(model())(torch.randn(x.shape))
    asked.assert_not_called()
    lean(x)
    asked.assert_called()


@pytest.mark.parametrize(("max_bytes", "is_touched"), [("1GiB", False), ("24MiB", True)])
def test_a_step_far_below_its_budget_leaves_the_allocator_alone(max_bytes, is_touched, monkeypatch):
    """Giving memory back would only cost page faults there."""
    monkeypatch.setattr(allocator, "make_room", asked := mock.Mock())
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(16)))
    lean, x = slimskip.convert(model, max_bytes=max_bytes), torch.randn(1 << 15, 8)
    for _ in range(2):  # the first step has no plan yet, and so recomputes
        asked.reset_mock()
        lean(x).sum().backward()
    assert asked.called == is_touched
