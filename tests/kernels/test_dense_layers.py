"""Whole blocks through the interpreter. Every launch is watched for stray accesses and races."""

import collections
import copy
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from benchmarks.kernel_plans import planning
from slimskip import SlimskipWarning
from slimskip.backends.kernels.dense import features, moments, pointwise, sums
from slimskip.backends.kernels.dense import ops as dense
from slimskip.backends.kernels.runtime import selection
from slimskip.backends.kernels.runtime.execution import variant_of
from slimskip.backends.torch.dense.kernels import ops as dense_kernel_ops
from slimskip.backends.torch.dense.kernels import running
from slimskip.backends.torch.dense.kernels import trial as dense_kernel_trial
from slimskip.commands import info
from slimskip.layers.torch import DenseBlock, Transition
from tests.support import dense_kernel_checks as checks
from tests.support.comparing import assert_same
from tests.support.dense_kernel_checks import assert_matches_plain, launchers_run, network
from tests.support.kernel_tools import watched
from tests.support.on_torch.dense_tools import in_mode, randomise, relative_error, step

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
BOTH_LAYOUTS = pytest.mark.parametrize("layout", checks.LAYOUTS[:2])


@pytest.fixture(autouse=True)
def kernels_on(monkeypatch):
    monkeypatch.setenv("SLIMSKIP_KERNELS", "on")


@pytest.fixture(autouse=True)
def seen(request):
    """The first-use check is slow in the interpreter, so only its own tests run it."""
    skipped = "first_use" not in request.node.name
    compare = (lambda *_: None) if skipped else selection.compare
    fresh = mock.patch.multiple(selection, _verdicts={}, _warned=set(), compare=compare)
    running.recordings_of.cache_clear()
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
def test_several_panels_and_groups_each_way(layout, growth, monkeypatch, seen):
    monkeypatch.setattr(pointwise, "_FEWEST_PANELS", 2)
    monkeypatch.setattr(pointwise, "_BACKWARD_PROGRAMS", 4)
    monkeypatch.setitem(sums._KERNEL_PANEL, "KERNEL_GROUPS", 1)
    monkeypatch.setitem(sums._KERNEL_PANEL, "KERNEL_ELEMENTS", 2048)
    monkeypatch.setattr(features, "REDUCING_PROGRAMS", 6)
    monkeypatch.setitem(moments.MERGE_PANEL, "BLOCK_GROUPS", 2)
    monkeypatch.setitem(moments.MERGE_PANEL, "BLOCK_CHANNELS", 64)
    monkeypatch.setattr(pointwise, "_TALL_PANELS_FROM", 100 if growth == 12 else 1000)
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


def recordings_made(monkeypatch):
    made, record = [], running._record
    monkeypatch.setattr(running, "_record", lambda *a: made.append(record(*a)) or made[-1])
    return made


@BOTH_LAYOUTS
def test_one_recording_serves_other_sizes(layout, monkeypatch):
    made, block = recordings_made(monkeypatch), network()[0]
    for shape in [(2, 8, 3, 5), (3, 8, 5, 3), (5, 8, 3, 3)]:
        assert_matches_plain(copy.deepcopy(block), torch.randn(shape), layout)
    assert len(made) == 2  # forward and backward


@BOTH_LAYOUTS
def test_sizes_that_need_other_kernels_get_their_own_recording(layout):
    """The watcher would fail a launch whose hints do not hold."""
    model = network()
    for shape in [(2, 8, 4, 4), (2, 8, 5, 4), (1, 8, 4, 6), (2, 8, 2, 2), (3, 8, 5, 5)]:
        assert_matches_plain(copy.deepcopy(model), torch.randn(shape), layout)


def test_a_recording_notices_weights_that_moved():
    block, x = randomise(DenseBlock(4, 1, 4)), torch.randn(2, 4, 4, 4)
    moves = [
        lambda weight: weight,
        lambda weight: torch.cat([weight.new_zeros(1), weight.flatten()])[1:].view(weight.shape),
        lambda weight: checks.laid_out(weight, "strided"),
    ]
    for move in moves:
        moved = copy.deepcopy(block)
        for parameter in moved.parameters():
            parameter.data = move(parameter.data)
        assert_same(step(moved, x), step(in_mode(block, "plain"), x), 1e-4)


@pytest.mark.parametrize(
    ("how", "dtype", "layout", "options"),
    [
        ("half weights", torch.float32, "usual", {"dropout": 0.3, "bias": True}),
        ("autocast", torch.float16, "channels last", {"mode": "fast"}),
        ("half weights", torch.bfloat16, "channels last", {}),
    ],
)
def test_first_use_check_runs_every_variant_and_passes(
    how, dtype, layout, options, monkeypatch, seen
):
    made, model = recordings_made(monkeypatch), network(**options)[:2]
    x = checks.laid_out(torch.randn(2, 8, 2, 11), layout)
    if how == "half weights":
        model, x = model.to(dtype), x.to(dtype)
    step(model, x, torch.autocast("cpu", torch.float16, enabled=how == "autocast")(model.forward))
    runs = collections.Counter(variant_of(each.launch) for each in seen)
    real = collections.Counter(variant for each in made for variant in each.variants)
    assert runs == real + real
    assert len({each.name for each in seen}) == 8


@pytest.mark.parametrize("fault", ["moments", "one variant of the backward product"])
def test_first_use_check_catches_a_wrong_kernel(fault, monkeypatch):
    merging, launch = moments.merging, pointwise.launch

    def with_another_slope(kernel, *arguments, **constants):
        wrong = kernel is pointwise.pointwise_backward and arguments[5] is None
        return launch(kernel, *arguments, **constants | ({"SLOPE": 0.5} if wrong else {}))

    if fault == "moments":
        monkeypatch.setattr(moments, "merging", lambda *a: merging(*a[:3], 2 * a[3], a[4]))
    else:
        monkeypatch.setattr(pointwise, "launch", with_another_slope)
    block, x = randomise(DenseBlock(4, 1, 4)), torch.randn(2, 4, 4, 4)
    expected = step(in_mode(block, "plain"), x)
    with pytest.warns(SlimskipWarning, match="results differ") as caught:
        assert_same(step(block, x), expected, 1e-4)
    assert len(caught) == 1


def test_first_use_check_runs_the_tall_panels_and_groups_of_a_large_input(monkeypatch, seen):
    monkeypatch.setattr(pointwise, "_TALL_PANELS_FROM", 100)
    monkeypatch.setattr(dense_kernel_ops, "WORKSPACE_ELEMENTS", 600)
    with torch.no_grad():
        DenseBlock(2, 1, 1)(torch.randn(3, 2, 10, 10))
    products = [each.launch.arguments for each in seen if each.name == "pointwise_forward"]
    assert [(each[0].rows.value, each[-3].value) for each in products] == [(60, 128), (300, 128)]
    assert sum(each.name == "activate_forward" for each in seen) == 2 * 3


@settings(max_examples=60)
@given(st.data())
def test_the_check_finds_twins_for_any_size_and_layout(data):
    sizes = data.draw(st.lists(st.integers(2, 300), min_size=1, max_size=3))
    shape = (data.draw(st.sampled_from([1, 2, 7, 64, 333])), data.draw(st.integers(1, 40)), *sizes)
    options = {"spatial_dims": len(sizes), "device": "meta"}
    block = DenseBlock(shape[1], 2, 12, keep_input=data.draw(st.booleans()), mode="fast", **options)
    model = nn.Sequential(block, Transition(block.out_channels, 5, **options))
    x = checks.laid_out(
        torch.empty(shape, device="meta"), data.draw(st.sampled_from(checks.LAYOUTS))
    )
    rows = []

    def check(recording, function, plan, real):
        (store, *_), _ = dense_kernel_trial.twin_layouts(recording, plan, real)
        rows.append(store.numel() // store.shape[-1])

    with (
        planning(),
        mock.patch.object(dense_kernel_trial, "check", check),
        mock.patch.object(selection, "trial_rows", lambda: 4096),
    ):
        model(x).sum().backward()
    real = x.numel() // shape[1]
    assert len(rows) == 4
    assert all(min(real, 4096) <= each <= max(real, 16000) for each in rows)


def test_first_use_check_of_info_takes_the_default_layout(monkeypatch):
    layouts = []

    def check(recording, function, plan, real):
        layouts.append(plan.adjacent)
        return selection.Obstacle("a reason", True)

    monkeypatch.setattr(dense_kernel_trial, "check", check)
    assert info._torch_dense(torch.device("cpu"), "bfloat16").reason == "a reason"
    assert layouts == [False] * 4
