import pytest
import torch
from torch import nn

from slimskip.backends.torch.skips import gate_kernels
from slimskip.layers.torch import SkipSum
from tests.support.on_torch.skip_models import assert_like_plain, image, small_graph

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize("mode", ["lean", "fast"])
def test_a_graph_with_dropout_matches_plain_mode(mode):
    x = image().cuda().requires_grad_()
    assert_like_plain(small_graph(mode).cuda(), x, lambda graph, x: graph(x).cpu())


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 5e-2)])
def test_a_sum_runs_on_the_kernels(dtype, tolerance):
    x = image(3, 5, 33, 31).to("cuda", dtype).requires_grad_()
    assert gate_kernels.FAMILY.runner(x) is not None
    layer = SkipSum([None, nn.Tanh(), nn.Dropout()]).cuda()
    assert_like_plain(layer, x, lambda layer, x: layer(x).square().mean().cpu()[None], tolerance)
