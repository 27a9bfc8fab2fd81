"""The dense kernels on a GPU. Under GPU_DRY_RUN=1 they rehearse, tiny, in the interpreter."""

import copy
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from slimskip.backends.kernels.runtime import selection
from slimskip.layers.torch import DenseBlock, Transition
from tests.support import dense_kernel_checks as checks
from tests.support.comparing import assert_same
from tests.support.on_torch.dense_tools import in_mode, randomise, relative_error, step

DRY_RUN = bool(os.environ.get("GPU_DRY_RUN"))
DEVICE = "cpu" if DRY_RUN else "cuda"
real_gpu = pytest.mark.skipif(DRY_RUN, reason="cannot be rehearsed")
pytestmark = [
    pytest.mark.skipif(not (DRY_RUN or torch.cuda.is_available()), reason="needs CUDA"),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]


@pytest.fixture(autouse=True)
def default_setting(monkeypatch):
    monkeypatch.setenv("SLIMSKIP_KERNELS", "on" if DRY_RUN else "auto")
    if DRY_RUN:
        monkeypatch.setattr(selection, "compare", lambda *_: None)


def case(growth=32, size=56, layout="channels last"):
    """A gentle slope, since values that round across a ReLU's kink would hide small faults."""
    growth, shape = (2, (2, 4, 4, 4)) if DRY_RUN else (growth, (12, 2 * growth, size, size))
    model = checks.network(growth, shape[1], activation="leaky_relu", negative_slope=0.8)
    return model.to(DEVICE), checks.laid_out(torch.randn(shape, device=DEVICE), layout)


@pytest.mark.parametrize("kind", [DenseBlock, Transition])
@settings(max_examples=1 if DRY_RUN else 5)
@given(data=st.data())
def test_options_match_plain_layers_without_tf32(kind, data):
    module, x, layout = checks.draw_case(data, kind)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        checks.assert_matches_plain(module.to(DEVICE), x.to(DEVICE), layout)


@pytest.mark.parametrize(
    ("growth", "size", "layout", "how", "dtype"),
    [
        (32, 56, "channels last", "autocast with a half input", torch.bfloat16),
        (32, 14, "usual", "half weights", torch.bfloat16),
        (12, 32, "channels last", "autocast with a half input", torch.float16),
        (32, 28, "channels last", "autocast", torch.bfloat16),
        (7, 9, "usual", "half weights", torch.float16),
    ][: 1 if DRY_RUN else None],
)
def test_half_precision_is_as_accurate_as_plain(growth, size, layout, how, dtype):
    checks.assert_as_accurate_as_plain(*case(growth, size, layout), how, dtype)


@pytest.mark.parametrize("layout", checks.LAYOUTS[:2])
def test_tf32_is_as_accurate_as_cudnn(layout):
    model, x = case(size=28, layout=layout)
    exact = step(in_mode(model, "plain").double(), x.double())
    plain = step(in_mode(model, "plain"), x)
    with checks.launchers_run() as names:
        found = step(model, x)
    assert "pointwise.backward" in names
    for name, wanted in exact.items():
        wanted = wanted.double()
        limit = 3 * relative_error(plain[name], wanted) + 2e-3
        assert relative_error(found[name], wanted) <= limit, name


def test_two_runs_agree_bit_for_bit():
    model, x = case()
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        runs = [step(copy.deepcopy(model).bfloat16(), x.bfloat16()) for _ in range(2)]
    assert_same(*runs, 0)


@real_gpu
def test_a_step_replays_as_a_cuda_graph():
    """Capture fails on any host synchronisation, and misses a launch on any other stream."""
    model, x = case()
    model, x = model.bfloat16(), x.bfloat16()

    def gradients():
        return torch.autograd.grad(model(x).float().square().mean(), list(model.parameters()))

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        with torch.cuda.stream(stream):
            gradients()
        with torch.cuda.graph(graph, stream=stream), checks.launchers_run() as names:
            captured = gradients()
        x.normal_()
        graph.replay()
        assert "pointwise.backward" in names
        assert_same(captured, gradients(), 1e-2)


@real_gpu
def test_a_store_of_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB")
    torch.manual_seed(0)
    block = randomise(DenseBlock(224, 1, 32, bottleneck=1)).cuda().bfloat16().eval()
    x = torch.randn(2100, 64, 64, 224, device="cuda", dtype=torch.bfloat16).movedim(-1, 1)
    last = x[-2:].clone().requires_grad_()
    output, expected = block(x.requires_grad_()), in_mode(block, "plain")(last)
    assert output.numel() > 2**31
    found = torch.autograd.grad(output, x, output.detach())[0][-2:]
    assert relative_error(output.detach()[-2:], expected.detach().double()) < 1e-2
    assert relative_error(found, torch.autograd.grad(expected, last, expected)[0].double()) < 5e-2


@real_gpu
def test_a_block_keeps_its_saving():
    def peak(mode):
        block = DenseBlock(64, 24, 32, mode=mode).cuda().bfloat16()
        x = torch.randn(32, 28, 28, 64, device="cuda", dtype=torch.bfloat16).movedim(-1, 1)
        for _ in range(2):
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            block(x).mean((2, 3)).square().sum().backward()
        return torch.cuda.max_memory_allocated() - before

    assert 6 * peak("lean") < peak("plain")
