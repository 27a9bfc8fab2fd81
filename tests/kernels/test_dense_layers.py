"""Whole blocks through the interpreter. Every launch is watched for stray accesses and races."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from slimskip import SlimskipWarning
from slimskip.backends.kernels import dense, features, moments, pointwise, selection, sums
from slimskip.backends.torch import dense_kernel_ops
from slimskip.layers.torch import DenseBlock, Transition
from tests import dense_kernel_checks as checks
from tests.dense_kernel_checks import assert_matches_plain, launchers_run, network
from tests.kernel_tools import watched
from tests.on_torch.dense_tools import assert_same, in_mode, randomise, relative_error, step

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
BOTH_LAYOUTS = pytest.mark.parametrize("layout", checks.LAYOUTS[:2])


@pytest.fixture(autouse=True)
def kernels_on(monkeypatch):
    monkeypatch.setenv("SLIMSKIP_KERNELS", "on")


@pytest.fixture(autouse=True)
def seen(request):
    """The first-use check is slow in the interpreter, so only its own tests run it."""
    skipped = "first_use" not in request.node.name
    compare = (lambda *_: None) if skipped else selection._compare
    fresh = mock.patch.multiple(selection, _verdicts={}, _warned=set(), _compare=compare)
    with fresh, watched() as seen:
        yield seen


@settings(max_examples=24)
@given(st.data())
def test_block_matches_plain_layers(data):
    assert_matches_plain(*checks.draw_case(data, DenseBlock))


@settings(max_examples=20)
@given(st.data())
def test_transition_matches_plain_layers(data):
    assert_matches_plain(*checks.draw_case(data, Transition))


@BOTH_LAYOUTS
@pytest.mark.parametrize("growth", [12, 31])
def test_several_tiles_and_groups_each_way(layout, growth, monkeypatch, seen):
    monkeypatch.setattr(pointwise, "_FEWEST_TILES", 2)
    monkeypatch.setattr(pointwise, "_BACKWARD_PROGRAMS", 4)
    monkeypatch.setitem(sums._KERNEL_TILE, "KERNEL_GROUPS", 1)
    monkeypatch.setitem(sums._KERNEL_TILE, "KERNEL_ELEMENTS", 2048)
    monkeypatch.setattr(features, "REDUCING_PROGRAMS", 6)
    monkeypatch.setitem(moments.MERGE_TILE, "BLOCK_GROUPS", 2)
    monkeypatch.setitem(moments.MERGE_TILE, "BLOCK_CHANNELS", 64)
    monkeypatch.setattr(pointwise, "_TALL_TILES_FROM", 100 if growth == 12 else 1000)
    torch.manual_seed(0)
    model = randomise(nn.Sequential(DenseBlock(68, 1, growth), Transition(68 + growth, 3)))
    assert_matches_plain(model, torch.randn(2, 68, 9, 9), layout)
    assert all(each.launch.grid[0] > 1 for each in seen if not each.name.startswith("merge"))


@pytest.mark.parametrize("why", ["too wide", "float32 without TF32, as on a GPU"])
def test_some_bottlenecks_go_to_the_framework(why, monkeypatch, seen):
    if why == "too wide":
        monkeypatch.setattr(pointwise, "MOST_OUTPUTS", 8)
    else:
        monkeypatch.setattr(dense, "selection", mock.Mock(interpreting=lambda: False))
    assert_matches_plain(network(), torch.randn(2, 8, 4, 4), "channels last")
    assert not any(each.name.startswith("pointwise") for each in seen)


@BOTH_LAYOUTS
def test_wide_spatial_stages_take_a_few_samples_at_a_time(layout, monkeypatch, seen):
    monkeypatch.setattr(dense_kernel_ops, "WORKSPACE_ELEMENTS", 400)
    torch.manual_seed(0)
    block = randomise(DenseBlock(8, 2, 4, bottleneck=None, bias=True))
    assert_matches_plain(block, torch.randn(5, 8, 4, 4), layout)
    assert max(each.written for each in seen if each.name == "activate_forward") <= 400 * 4


@pytest.mark.parametrize("change", [{"affine": False}, {"track_running_stats": False}])
def test_norms_without_weights_or_buffers(change):
    model = network()
    model[0].denselayer2.norm1 = nn.BatchNorm2d(12, **change)
    model[0].denselayer2.norm2 = nn.BatchNorm2d(16, **change)
    model[1].norm = nn.BatchNorm2d(16, **change)
    assert_matches_plain(model, torch.randn(2, 8, 4, 4), "usual")


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(2, 3),
        lambda x: x.permute(1, 3, 0, 2),
        lambda x: x[:, :, :1, :1].expand(x.shape),
        lambda x: x[:1, :1].expand(x.shape),
    ],
)
def test_inputs_with_axes_in_any_order(view):
    torch.manual_seed(0)
    x = view(torch.randn(4, 4, 4, 4))
    for module in (randomise(Transition(4, 2)), randomise(DenseBlock(4, 1, 2, bottleneck=None))):
        expected = step(in_mode(module, "plain"), x)
        assert_same(step(module, x), expected, 1e-4)


def test_weights_that_are_strided_views():
    block = randomise(DenseBlock(5, 1, 3, bias=True))
    expected = step(in_mode(block, "plain"), x := torch.randn(2, 5, 4, 4))
    for parameter in block.parameters():
        parameter.data = checks.laid_out(parameter.data, "strided")
    assert_same(step(block, x), expected, 1e-4)


@BOTH_LAYOUTS
def test_inference_matches_plain_layers(layout, seen):
    model, x = network().eval(), checks.laid_out(torch.randn(3, 8, 6, 5), layout)
    with torch.no_grad():
        found, expected = model(x), in_mode(model, "plain")(x)
    assert_same(found, expected, 1e-5)
    assert found.stride() == expected.stride()
    assert {each.name for each in seen} == {
        "write_and_measure",
        "pointwise_forward",
        "activate_forward",
    }


@pytest.mark.parametrize(
    ("how", "dtype"),
    [
        ("autocast", torch.bfloat16),
        ("autocast with a half input", torch.float16),
        ("half weights", torch.bfloat16),
    ],
)
def test_half_precision_is_as_accurate_as_plain(how, dtype):
    # A gentle slope: with ReLU, a few values that round across the kink would decide the outcome.
    model = network(bias=True, activation="leaky_relu", negative_slope=0.9)
    checks.assert_as_accurate_as_plain(model, torch.randn(4, 8, 8, 8), how, dtype)


def test_a_mean_of_1000_keeps_its_accuracy():
    model, x = network(), torch.randn(4, 8, 16, 16) + 1000
    exact = step(in_mode(model, "plain").double(), x.double())
    for name, value in step(model, x).items():
        limit = 3e-2 if name.startswith("d ") else 2e-4
        assert relative_error(value, exact[name].double()) < limit, name


def test_rows_past_the_end_cannot_overflow_float16():
    block = DenseBlock(2, 1, 2).half()
    x = torch.full((1, 2, 3, 3), 1000, dtype=torch.float16)
    assert all(each.isfinite().all() for each in step(block, x).values())


def test_counted_bytes_are_those_that_the_kernels_touch(seen):
    from benchmarks.kernel_costs import bytes_moved

    x = checks.laid_out(torch.randn(2, 8, 8, 8), "channels last")
    step(network().bfloat16(), x.bfloat16())
    for each in seen:
        assert bytes_moved(each.launch) == pytest.approx(each.read + each.written, abs=64), (
            each.name
        )


def test_nan_reaches_the_output():
    block, x = DenseBlock(2, 1, 2, keep_input=False).eval(), torch.randn(1, 2, 5, 5)
    x[0, 0, 0, 0], x[0, 1, 4, 4] = torch.nan, -torch.inf
    with torch.no_grad():
        assert torch.equal(block(x).isnan(), in_mode(block, "plain")(x).isnan())


def test_the_callers_tensors_are_left_alone():
    block = DenseBlock(4, 2, 4)
    x, upstream = torch.randn(2, 4, 4, 4, requires_grad=True), torch.randn(2, 12, 4, 4)
    before = [x.detach().clone(), upstream.clone()]
    block(x).backward(upstream)
    assert_same([x.detach(), upstream], before, 0)


def test_torch_compile_reaches_the_kernels():
    model, x = network(), torch.randn(2, 8, 4, 4)
    expected = step(in_mode(model, "plain"), x)
    with launchers_run() as names:
        found = step(model, x, torch.compile(model, backend="aot_eager", fullgraph=True))
    assert {"pointwise.forward", "pointwise.backward"} <= set(names)
    assert_same(found, expected, 1e-3)


@pytest.mark.parametrize(("value", "dtype"), [("off", torch.float32), ("on", torch.float64)])
def test_no_kernel_runs_where_none_should(value, dtype, monkeypatch, seen):
    monkeypatch.setenv("SLIMSKIP_KERNELS", value)
    step(network().to(dtype), torch.randn(2, 8, 4, 4, dtype=dtype))
    assert not seen


@pytest.mark.parametrize(
    ("store", "kernel", "adjacent", "tf32"),
    [
        (torch.float32, torch.float32, False, True),
        (torch.float32, torch.float16, True, False),
        (torch.bfloat16, torch.bfloat16, True, False),
    ],
)
def test_first_use_check_passes_and_tries_every_kernel(store, kernel, adjacent, tf32, seen):
    from slimskip.backends.torch.dense_kernels import FAMILY

    assert FAMILY.runner(torch.ones(1, dtype=store), kernel, adjacent, tf32)
    assert len({each.name for each in seen}) == 8


def test_first_use_check_catches_a_wrong_kernel(monkeypatch):
    merging = moments.merging
    monkeypatch.setattr(
        moments, "merging", lambda *given: merging(*given[:3], 2 * given[3], given[4])
    )
    block, x = randomise(DenseBlock(4, 1, 4)), torch.randn(2, 4, 4, 4)
    expected = step(in_mode(block, "plain"), x)
    with pytest.warns(SlimskipWarning, match="results differ") as caught:
        assert_same(step(block, x), expected, 1e-4)
    assert len(caught) == 1
