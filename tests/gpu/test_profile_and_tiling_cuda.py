"""The profiler against CUDA's own counter, and tiles sent from the host to a GPU."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

from slimskip.profiling import profile  # noqa: E402
from slimskip.tiling import tiled  # noqa: E402


def network():
    widths = [(3, 32), (32, 32), (32, 3)]
    return torch.nn.Sequential(*(torch.nn.Conv2d(a, b, 3, padding=1) for a, b in widths)).cuda()


def counted_peak(step):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def test_peak_matches_the_allocator_s_counter():
    model, x = network(), torch.randn(8, 3, 256, 256, device="cuda")

    def step():
        model(x).sum().backward()

    report = profile(step, warmup=2)
    assert report.device == "cuda:0"
    assert report.peak_bytes == pytest.approx(counted_peak(step), rel=0.05)
    assert {"0", "1", "2"} <= {b.layer for b in report.allocations if b.phase == "backward"}


def test_host_arrays_with_a_model_on_the_gpu(tmp_path):
    model, x = network().double(), np.random.default_rng(0).normal(size=(1, 3, 301, 307))
    result = tiled(model, x, tile_size=64, out=tmp_path / "y.npy")
    np.testing.assert_allclose(result, model(torch.tensor(x).cuda()).numpy(force=True), atol=1e-10)


def test_max_bytes_is_kept():
    model, x, budget = network(), torch.randn(1, 3, 2000, 2000), 128 * 2**20
    assert counted_peak(lambda: tiled(model, x, max_bytes=budget)) <= budget
