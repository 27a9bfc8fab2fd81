"""Bad input is refused, and what belongs to the caller stays as it was."""

import numpy as np
import pytest
import torch
from torch import nn

from slimskip.backends.frameworks import SlimskipWarning
from slimskip.backends.torch import internals
from slimskip.backends.torch.dense import ownership, passes
from slimskip.layers.torch import DenseBlock, Transition
from tests.support.comparing import assert_same
from tests.support.on_torch.dense_tools import in_mode, randomise, step

LAYERS = [
    lambda **options: DenseBlock(3, 2, 2, **options),
    lambda **options: Transition(3, 2, **options),
]

pytestmark = pytest.mark.usefixtures("every_path")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"in_channels": 0}, ValueError, "at least 1. Received: in_channels=0"),
        ({"num_layers": -1}, ValueError, "at least 1. Received: num_layers=-1"),
        ({"growth_rate": 2.5}, TypeError, "integer.*growth_rate=2.5"),
        ({"bottleneck": True}, TypeError, "bottleneck=True"),
        ({"bottleneck": 0}, ValueError, "bottleneck=0"),
        ({"dropout": 1.5}, ValueError, "from 0 to 1. Received: dropout=1.5"),
        ({"dropout": float("nan")}, ValueError, "dropout=nan"),
        ({"mode": "slim"}, ValueError, "'lean', 'fast', 'plain'. Received: mode='slim'"),
        ({"spatial_dims": 4}, ValueError, "1, 2, 3. Received: spatial_dims=4"),
        ({"kernel_size": (3, 3, 3)}, ValueError, "each of the 2 spatial axes"),
        ({"dilation": 0}, ValueError, "dilation=0"),
        ({"norm": "group"}, ValueError, "'batch', None. Received: norm='group'"),
        ({"activation": "gelu"}, ValueError, "activation='gelu'"),
        ({"negative_slope": 0.1}, ValueError, 'needs activation="leaky_relu"'),
        ({"activation": "leaky_relu", "negative_slope": -1}, ValueError, "negative_slope=-1"),
        ({"eps": 0}, ValueError, "eps=0"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        DenseBlock(**{"in_channels": 3, "num_layers": 2, "growth_rate": 2} | options)


@pytest.mark.parametrize("make", LAYERS)
@pytest.mark.parametrize("mode", ["lean", "plain"])
@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.ones(3, 4, 4), ValueError, r"\[batch, 3, height, width\].*shape=\(3, 4, 4\)"),
        (torch.ones(2, 4, 4, 3), ValueError, r"channel axis.*shape=\(2, 4, 4, 3\)"),
        (torch.ones(2, 3, 4, 4).double(), TypeError, "float32 weights.*dtype=torch.float64"),
        (torch.ones(2, 3, 4, 4).byte(), TypeError, "dtype=torch.uint8"),
        (torch.ones(2, 3, 4, 4, device="meta"), ValueError, "on cpu.*device=meta"),
        (np.ones((2, 3, 4, 4)), TypeError, "one torch tensor. Received: ndarray"),
    ],
)
def test_bad_input_changes_nothing(make, mode, x, error, message):
    layer = make(mode=mode)
    before = in_mode(layer, mode).state_dict()
    with pytest.raises(error, match=message):
        layer(x)
    assert_same(layer.state_dict(), before, 0)


def test_inputs_that_are_too_small():
    with pytest.raises(ValueError, match=r"at least 2 long.*\(1, 4\)"):
        Transition(3, 2)(torch.ones(2, 3, 1, 4))
    with pytest.raises(ValueError, match="more than one value per channel"):
        DenseBlock(3, 2, 2)(torch.ones(1, 3, 1, 1))
    assert DenseBlock(3, 2, 2)(torch.ones(0, 3, 4, 4)).shape == (0, 7, 4, 4)


def test_a_mode_set_later_is_checked():
    block = DenseBlock(3, 2, 2)
    block.mode = "Lean"
    with pytest.raises(ValueError, match="mode='Lean'"):
        block(torch.ones(2, 3, 4, 4))


@pytest.mark.parametrize("make", LAYERS)
def test_second_derivatives_need_plain_mode(make):
    x = torch.randn(2, 3, 4, 4, dtype=torch.float64, requires_grad=True)
    for mode in ("lean", "fast"):
        with pytest.raises(RuntimeError, match='mode="plain"'):
            torch.autograd.grad(make(mode=mode).double()(x).sum(), x, create_graph=True)
    layer = make().double().eval()
    with pytest.raises(RuntimeError, match='mode="plain"'):
        torch.func.grad(lambda x: layer(x).sum())(x)
    assert torch.autograd.gradgradcheck(make(mode="plain").double(), x, fast_mode=True)


@pytest.mark.parametrize("keep_input", [True, False])
def test_changing_the_output_in_place_is_caught(keep_input):
    output = DenseBlock(3, 2, 2, keep_input=keep_input)(torch.randn(2, 3, 4, 4)).relu_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize("make", LAYERS)
@pytest.mark.parametrize("norm", ["batch", None])
@pytest.mark.parametrize("mode", ["lean", "fast", "plain"])
def test_the_callers_input_output_and_gradient_are_untouched(make, norm, mode):
    x = torch.randn(2, 3, 4, 4, requires_grad=True)
    output = make(norm=norm, mode=mode)(x)
    gradient = torch.randn_like(output)
    before = [each.detach().clone() for each in (x, output, gradient)]
    output.backward(gradient)
    assert_same([x, output, gradient], before, 0)


@pytest.fixture
def adopted(monkeypatch):
    """For each backward of a block, whether it took over the gradient that it was handed."""
    record, original = [], passes.gradient_store

    def spy(plan, data, upstream, *, ours):
        result = original(plan, data, upstream, ours=ours)
        record.append(result is upstream)
        return result

    monkeypatch.setattr(passes, "gradient_store", spy)
    return record


def block_and_transition():
    torch.manual_seed(0)
    model = randomise(nn.Sequential(DenseBlock(3, 2, 2), Transition(7, 2)).double())
    return model, torch.randn(2, 3, 4, 4, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_block_takes_over_a_gradient_that_nothing_else_holds(adopted, layout):
    model, x = block_and_transition()
    step(model, x.contiguous(memory_format=layout))
    assert adopted == [True]


HOLDERS = {
    "itself": lambda gradient: gradient,
    "detached": lambda gradient: gradient.detach(),
    "view": lambda gradient: gradient[:, :3],
    "numpy": lambda gradient: gradient.numpy(),
    "dlpack": lambda gradient: torch.from_dlpack(gradient),
    "storage": lambda gradient: gradient.untyped_storage(),
}


@pytest.mark.parametrize("holder", [*HOLDERS, "retain_grad", "grad", "sum", "replaced"])
def test_a_gradient_that_is_held_elsewhere_is_not_overwritten(holder):
    def run(mode):
        model, x = block_and_transition()
        block, transition = in_mode(model, mode)
        other = x.repeat(1, 3, 1, 1)[:, :7].sin()  # made first, so its backward runs last
        hidden, held = block(x), []
        if holder in HOLDERS:
            hidden.register_hook(lambda gradient: held.append(HOLDERS[holder](gradient)))
        elif holder == "retain_grad":
            hidden.retain_grad()
        elif holder == "replaced":
            held.append(np.ones(hidden.shape))
            hidden.register_hook(lambda _: torch.from_numpy(held[0]))
        loss = transition(hidden + other if holder == "sum" else hidden).square().sum()
        if holder == "grad":
            return torch.autograd.grad(loss, [x, hidden])
        loss.backward()
        if holder == "storage":
            held = [x.new_empty(0).set_(held[0])]
        return [x.grad, *held, hidden.grad if holder == "retain_grad" else None]

    assert_same(run("lean"), run("plain"))


def test_without_usable_reference_counts_the_gradient_is_copied(adopted, monkeypatch):
    monkeypatch.setattr(internals.storage_use_count, "found", None)
    ownership.sole_holder.cache_clear()
    model, x = block_and_transition()
    try:
        with pytest.warns(SlimskipWarning, match="one more copy"):
            assert_same(step(in_mode(model, "lean"), x), step(in_mode(model, "plain"), x))
    finally:
        ownership.sole_holder.cache_clear()
    assert adopted == [False]


def test_fixed_statistics_may_change_between_forward_and_backward():
    model, x = block_and_transition()
    expected = step(in_mode(model, "plain").eval(), x)["d input"]

    def then_train(x):
        output = model.eval()(x)
        model.train()(x + 5)
        return output

    assert_same(step(model, x, then_train)["d input"], expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer, "relu1", nn.GELU()),
        lambda layer: setattr(layer, "norm2", nn.GroupNorm(2, 8)),
        lambda layer: setattr(layer, "conv2", nn.Conv2d(8, 2, 3, padding=1, groups=2)),
        lambda layer: setattr(layer.conv2, "padding_mode", "circular"),
        lambda layer: setattr(layer, "dropout", nn.Dropout2d(0.5)),
        lambda layer: layer.add_module("extra", nn.Tanh()),
        lambda layer: layer.register_forward_hook(lambda _, __, output: output * 2),
    ],
)
def test_replaced_children_are_honoured(change):
    model, x = block_and_transition()
    change(model[0].denselayer2)
    model[1].pool = nn.MaxPool2d(2)
    plain = in_mode(model.double(), "plain")
    assert_same(step(model, x), step(plain, x))
