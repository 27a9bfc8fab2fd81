import copy
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from slimskip.layers.torch import DenseBlock, Transition
from tests.reference import dense as reference
from tests.support import dense_cases as cases
from tests.support.comparing import assert_same
from tests.support.on_torch import dense_tools as tools
from tests.support.on_torch.dense_tools import in_mode, randomise, relative_error, step

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
LEAN_MODES = ["lean", "fast"]


def draw_input(data, shape):
    torch.manual_seed(0)
    x = torch.randn(shape, dtype=torch.float64)
    layout = data.draw(st.sampled_from(["usual", "channels last", "strided"]))
    if layout == "channels last":
        return x.movedim(1, -1).contiguous().movedim(-1, 1)
    return torch.stack([x, x], -1)[..., 0] if layout == "strided" else x


def vary_children(data, module):
    for norm in tools.norms_of(module):
        norm.train(data.draw(st.sampled_from([True, True, False])))
        norm.eps = data.draw(st.sampled_from([1e-3, 0.1]))
        norm.momentum = data.draw(st.sampled_from([0.1, 0.6, None]))
    for parameter in module.parameters():
        parameter.requires_grad_(data.draw(st.sampled_from([True, True, True, False])))


def draw_path(data):
    name = data.draw(st.sampled_from([*tools.PATHS, "chunked", "chunked"]))
    if name != "chunked":
        return tools.PATHS[name]()
    size = data.draw(st.sampled_from([8, 300, 1 << 18]))
    threads, wide_vectors = data.draw(st.sampled_from([1, 2, 3])), data.draw(st.booleans())
    return tools.as_if_large(size, threads, wide_vectors)


def check_against_reference(found, expected, back, stages, modules, before):
    np.testing.assert_allclose(tools.to_numpy(found["output"]), expected, atol=1e-9)
    gradient = back(tools.to_numpy(tools.weights_for(found["output"])))
    np.testing.assert_allclose(tools.to_numpy(found["d input"]), gradient, atol=1e-8)
    rows = gradient[..., 0].size
    for stage, (norm, _, conv), (old, _, _) in zip(stages, modules, before, strict=True):
        owners = {"kernel": conv.weight, "bias": conv.bias}
        if stage.gamma is not None:
            owners |= {"gamma": norm.weight, "beta": norm.bias}
        for name, wanted in stage.gradients.items():
            if owners[name].requires_grad:
                grad = owners[name].grad
                grad = tools.kernel_to_numpy(grad) if name == "kernel" else grad
                np.testing.assert_allclose(grad, wanted, atol=1e-8, err_msg=name)
        if stage.measured:
            share = 1.0 if norm.momentum is None else norm.momentum
            mean, variance = stage.measured[0], stage.measured[1] * rows / (rows - 1)
            for name, value in (("running_mean", mean), ("running_var", variance)):
                wanted = (1 - share) * getattr(old, name).numpy() + share * value
                np.testing.assert_allclose(getattr(norm, name), wanted, atol=1e-9)


def stages_of(layer):
    children = list(layer.children())[:-1]
    return [children[at : at + 3] for at in range(0, len(children), 3)]


@pytest.mark.parametrize("narrowing", [False, True])
@settings(max_examples=150)
@given(st.data())
def test_block_matches_plain_layers_and_reference(narrowing, data):
    shape = data.draw(cases.shapes())
    options = data.draw(cases.block_options(len(shape) - 2))
    if narrowing:  # convolutions to few channels have passes of their own
        options["bottleneck"] = 9 if len(shape) == 5 else 3
    x = draw_input(data, shape)
    mode = data.draw(st.sampled_from(LEAN_MODES))
    block = DenseBlock(shape[1], spatial_dims=len(shape) - 2, mode=mode, **options)
    vary_children(data, randomise(block.double()))
    before, plain = copy.deepcopy(block), in_mode(block, "plain")
    masks = []
    for layer in plain.values():
        layer.dropout.register_forward_hook(lambda _, given, out: masks.append((given[0], out)))

    with draw_path(data):
        found = step(block, x)
    assert_same(found, step(plain, x))

    factors = [tools.to_numpy(out != 0) / (1 - options["dropout"]) for _, out in masks]
    if options["dropout"] and any((given == 0).any() for given, _ in masks):
        return  # the mask cannot be read off an exact zero
    layers = [[tools.reference_stage(*s) for s in stages_of(layer)] for layer in before.values()]
    expected, back = reference.block(
        tools.to_numpy(x), layers, options["keep_input"], factors if options["dropout"] else None
    )
    flat = [[s for layer in each.values() for s in stages_of(layer)] for each in (block, before)]
    check_against_reference(found, expected, back, [s for each in layers for s in each], *flat)


@settings(max_examples=90)
@given(st.data())
def test_transition_matches_plain_layers_and_reference(data):
    shape = data.draw(cases.shapes())
    x = draw_input(data, shape)
    options = data.draw(cases.stage_options())
    module = Transition(shape[1], data.draw(st.integers(1, 5)), spatial_dims=x.ndim - 2, **options)
    vary_children(data, randomise(module.double()))
    before = copy.deepcopy(module)

    with draw_path(data):
        found = step(module, x)
    assert_same(found, step(in_mode(before, "plain"), x))

    children = [[(each.norm, each.relu, each.conv)] for each in (module, before)]
    stage = tools.reference_stage(*children[1][0])
    check_against_reference(
        found, *reference.transition(tools.to_numpy(x), stage), [stage], *children
    )


@settings(max_examples=30)
@given(st.data())
def test_inference_matches_plain_layers(data):
    shape = data.draw(cases.shapes())
    x = draw_input(data, shape)
    options = data.draw(cases.block_options(len(shape) - 2))
    block = randomise(DenseBlock(shape[1], spatial_dims=x.ndim - 2, **options).double()).eval()
    with draw_path(data), torch.no_grad():
        assert_same(block(x), in_mode(block, "plain")(x))


def network(**options):
    torch.manual_seed(0)
    blocks = [DenseBlock(4, 3, 4, **options), Transition(16, 6), DenseBlock(6, 2, 3, **options)]
    return randomise(nn.Sequential(*blocks))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("mode", LEAN_MODES)
@pytest.mark.usefixtures("every_path")
def test_training_matches_torchvision_step_for_step(mode, layout):
    from torchvision.models.densenet import _DenseBlock, _Transition

    ours = network(dropout=0.2, mode=mode).double().to(memory_format=layout)
    theirs = nn.Sequential(
        _DenseBlock(3, 4, 4, 4, 0.2), _Transition(16, 6), _DenseBlock(2, 6, 4, 3, 0.2)
    )
    theirs.double().to(memory_format=layout).load_state_dict(ours.state_dict())
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for model in (ours, theirs):
        torch.manual_seed(3)
        optimiser = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
        for _ in range(5):
            optimiser.zero_grad()
            x = torch.randn(3, 4, 9, 8, dtype=torch.float64).contiguous(memory_format=layout)
            output = model(x)
            assert output.is_contiguous(memory_format=layout)
            output.square().mean().backward()
            optimiser.step()
    assert_same(ours.state_dict(), theirs.state_dict())
    assert ours[0].denselayer1.norm2.num_batches_tracked == 5


@pytest.mark.parametrize("change", [{"affine": False}, {"track_running_stats": False}])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.usefixtures("every_path")
def test_norms_without_weights_or_buffers(change, training):
    model = network()
    model[0].denselayer2.norm1 = nn.BatchNorm2d(8, **change)
    model[0].denselayer2.norm2 = nn.BatchNorm2d(16, **change)
    model[1].norm = nn.BatchNorm2d(16, **change)
    model.double().train(training)
    plain, x = in_mode(model, "plain"), torch.randn(2, 4, 6, 6, dtype=torch.float64)
    assert_same(step(model, x), step(plain, x))


@pytest.mark.usefixtures("every_path")
def test_cumulative_average_over_several_steps():
    model = network(momentum=None).double()
    plain = in_mode(model, "plain")
    for shift in range(3):
        x = torch.randn(2, 4, 6, 6, dtype=torch.float64) + shift
        assert_same(step(model, x), step(plain, x))


def test_dropout_of_everything():
    block = DenseBlock(2, 2, 2, dropout=1.0).double()
    plain, x = in_mode(block, "plain"), torch.randn(2, 2, 4, 4, dtype=torch.float64)
    assert_same(step(block, x), step(plain, x))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(16, 4, 48, 48), (6, 4, 48, 48)], ids=["chunked", "small"])
def test_a_mean_of_1000_keeps_its_accuracy_in_float32(layout, shape):
    model = network()
    x = (torch.randn(shape) + 1000).contiguous(memory_format=layout)
    exact = step(in_mode(model, "plain").double(), x.double())
    plain = step(in_mode(model, "plain"), x.contiguous())  # torch's more accurate layout
    for name, value in step(model, x).items():
        # Rounding at 1000 moves a few values across the ReLU's kink, in the plain code as well.
        limit = 2e-4
        if name.startswith("d "):
            limit = 2 * max(relative_error(plain[each], exact[each].double()) for each in plain)
        assert relative_error(value, exact[name].double()) < limit, name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("how", ["autocast", "autocast with a half input", "half weights"])
@pytest.mark.parametrize("mode", LEAN_MODES)
@pytest.mark.usefixtures("every_path")
def test_half_precision_is_as_accurate_as_plain(mode, how, dtype):
    model = network(mode=mode, bias=True)
    x = torch.randn(4, 4, 12, 12).to(dtype)
    if how == "half weights":
        model.to(dtype)
    elif how == "autocast":
        x = x.float()
    exact = step(in_mode(model, "plain").double(), x.double())

    def run(module):
        enabled = how != "half weights"
        return step(module, x, torch.autocast("cpu", dtype, enabled=enabled)(module.forward))

    plain, lean = run(in_mode(model, "plain")), run(model)
    assert {name: each.dtype for name, each in lean.items()} == {
        name: each.dtype for name, each in plain.items()
    }

    def error(found, prefix):
        names = [name for name in exact if name.startswith(prefix)]
        return relative_error(*(torch.cat([r[n].flatten() for n in names]) for r in (found, exact)))

    for prefix in ("output", "d input", "d 0", "d 1", "d 2", "0.", "1."):
        assert error(lean, prefix) <= 2.5 * error(plain, prefix) + 4 * torch.finfo(dtype).eps, (
            prefix
        )


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.usefixtures("every_path")
def test_axes_of_size_one_whose_layout_is_ambiguous(dims, dtype):
    sizes = [(1,) * dims, (2,) + (1,) * (dims - 1), (1,) * (dims - 1) + (2,)]
    kernels = [3, (1,) * (dims - 1) + (3,), (3,) + (1,) * (dims - 1)]
    for channels, growth, size, kernel in itertools.product((1, 2, 9), (1, 2), sizes, kernels):
        options = {"bottleneck": None, "norm": None, "kernel_size": kernel, "spatial_dims": dims}
        block = DenseBlock(channels, 2, growth, dtype=dtype, **options)
        plain, x = in_mode(block, "plain"), torch.randn(1, channels, *size, dtype=dtype)
        assert_same(step(block, x.movedim(1, -1).clone().movedim(-1, 1)), step(plain, x), 1e-5)


def test_small_inputs_keep_no_more_for_backward_than_large_ones():
    block, x = DenseBlock(4, 3, 4), torch.randn(2, 4, 8, 8)

    def kept():
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape), id):
            block(x)
        return shapes

    with tools.as_if_large():
        expected = kept()
    assert kept() == expected
    assert [shape for shape in expected if shape[-2:] == (8, 8)] == [(2, 16, 8, 8)]


def test_a_pool_of_another_rank_is_called_as_it_is():
    transition = randomise(Transition(3, 4).double())
    transition.pool = nn.AvgPool3d(2)
    plain, x = in_mode(transition, "plain"), torch.randn(2, 3, 4, 4, dtype=torch.float64)
    found = step(transition, x)
    assert found["output"].shape == (2, 2, 2, 2)
    assert_same(found, step(plain, x))


def test_a_variance_beyond_float16_moves_the_running_one_as_in_plain_code():
    torch.manual_seed(0)
    lean, x = Transition(2, 2).half(), (torch.randn(4, 2, 8, 8) * 300).half()
    expected = 0.9 + 0.1 * x.double().var((0, 2, 3))
    assert (x.double().var((0, 2, 3)) > torch.finfo(torch.float16).max).all()
    lean(x)
    assert_same(lean.norm.running_var.double(), expected, 1e-3)


def test_strips_of_a_second_stage_that_is_pointwise():
    """Its gradient is made in place, and comes back as a view with other strides."""
    block = randomise(DenseBlock(2, 1, 1, kernel_size=1).double())
    x = torch.randn(3, 2, 4, 4, dtype=torch.float64)
    expected = step(in_mode(block, "plain"), x)
    with tools.as_if_large(8):
        assert_same(step(block, x), expected)


@pytest.mark.parametrize("shape", [(4, 4, 32, 32), (1, 4, 66, 48), (3, 4, 23, 23)])
@pytest.mark.parametrize("mode", LEAN_MODES)
def test_pointwise_convolutions_with_wide_vectors_in_float32(mode, shape):
    model = network(mode=mode, bias=True)
    x = torch.randn(shape).contiguous(memory_format=torch.channels_last)
    exact = step(in_mode(model, "plain").double(), x.double())
    with tools.as_if_large(1 << 14, wide_vectors=True):
        found = step(model, x)
    assert_same(*({name: x.double() for name, x in each.items()} for each in (found, exact)), 1e-3)
