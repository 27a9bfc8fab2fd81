import pytest
import torch
from torch import nn

from slimskip.backends.kernels import gated_sum
from slimskip.backends.torch.kernel_runner import TorchRunner
from slimskip.backends.torch.skips import gate_kernels
from slimskip.layers.torch import SkipSum
from tests.support.kernel_tools import watched
from tests.support.on_torch.skip_models import assert_like_plain, image, shaken

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("count", [1, 37, 4096, 9001])
def test_the_kernels_match_float64_and_stay_inside_their_arrays(dtype, count):
    first, second = (image(count, seed=seed).to(dtype) for seed in (0, 1))
    gate, runner = torch.tensor([0.375]), TorchRunner(torch.device("cpu"))
    with watched():
        total = gated_sum.add_scaled(runner, first.clone(), second, gate)
        of_term, of_gate = gated_sum.gate_gradients(runner, first, second, gate)
    first, second, close = first.double(), second.double(), TOLERANCES[dtype]
    torch.testing.assert_close(total.double(), first + 0.375 * second, rtol=close, atol=close)
    torch.testing.assert_close(of_term.double(), 0.375 * first, rtol=close, atol=close)
    torch.testing.assert_close(of_gate.double()[0], first @ second, rtol=1e-5, atol=1e-4)


def test_strided_arrays_are_refused():
    runner = TorchRunner(torch.device("cpu"))
    with pytest.raises(ValueError, match="dense, flat arrays"):
        gated_sum.add_scaled(runner, torch.ones(4), torch.ones(8)[::2], torch.ones(1))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_sum_runs_on_the_kernels(monkeypatch, layout):
    monkeypatch.setenv("SLIMSKIP_KERNELS", "on")
    layer = shaken(SkipSum([None, nn.Conv2d(3, 3, 3, padding=1)])).float()
    x = image().float().contiguous(memory_format=layout).requires_grad_()
    assert gate_kernels.FAMILY.runner(x) is not None
    with watched() as seen:
        assert_like_plain(layer, x, lambda layer, x: layer(x).square().contiguous(), 1e-4)
    assert seen[0].name == "_gated_add"
    if layout == torch.contiguous_format:
        assert [each.name for each in seen[1:]] == ["_gate_gradients", "_sum_partials"] * 2


def test_tensors_in_different_layouts_take_torchs_ops(monkeypatch):
    monkeypatch.setenv("SLIMSKIP_KERNELS", "on")
    x = image().float().requires_grad_()
    assert_like_plain(SkipSum([None, None]), x, lambda layer, x: layer([x, x.mT]), 1e-5)
