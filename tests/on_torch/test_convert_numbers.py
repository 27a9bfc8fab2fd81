import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchvision.models import DenseNet
from torchvision.models.densenet import _DenseBlock

from slimskip.backends.torch import chunks
from slimskip.backends.torch.dense import stem
from slimskip.conversion import convert, report
from slimskip.conversion.torch.rules.rule import rule_of
from slimskip.profiling import profile
from tests.support.on_torch.convert_tools import (
    FAMILIES,
    MonaiDenseNet,
    assert_same_step,
    images,
    monai_net,
    pair,
    paths,
    small_vovnets,
    timm_net,
    torchvision_net,
)

pytestmark = small_vovnets


def train(model, shape, steps):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-3)
    torch.manual_seed(3)
    losses = []
    for _ in range(steps):
        x, labels = torch.randn(shape, dtype=torch.float64), torch.randint(3, shape[:1])
        optimiser.zero_grad()
        losses.append(nn.functional.cross_entropy(model(x), labels))
        losses[-1].backward()
        optimiser.step()
    return torch.stack(losses).detach(), model.state_dict()


@pytest.mark.parametrize("family", FAMILIES)
def test_twenty_steps_give_the_same_losses_weights_and_buffers(family):
    build, shape, expected = FAMILIES[family]
    plain, lean = pair(build)
    assert set(paths(lean).values()) == expected
    assert list(lean.state_dict()) == list(plain.state_dict())
    torch.testing.assert_close(
        train(lean, shape, 20), train(plain, shape, 20), rtol=1e-8, atol=1e-9
    )
    assert_same_step(plain.eval(), lean.eval(), images(shape))
    with torch.inference_mode():
        torch.testing.assert_close(lean(images(shape)), plain(images(shape)), rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("mode", ["fast", "plain"])
def test_the_other_modes_take_the_same_step(family, mode):
    build, shape, _ = FAMILIES[family]
    assert_same_step(*pair(build, mode), images(shape))


@pytest.mark.parametrize("family", ["torchvision", "monai instance", "vovnet"])
def test_channels_last(family):
    build, shape, _ = FAMILIES[family]
    plain, lean = (each.to(memory_format=torch.channels_last) for each in pair(build))
    assert_same_step(plain, lean, images(shape).to(memory_format=torch.channels_last))


@settings(max_examples=25)
@given(
    dims=st.integers(1, 2),
    width=st.sampled_from([3, 16, 20, 40]),
    bias=st.booleans(),
    norm=st.sampled_from(["batch", "cumulative", "untracked", "bare", "frozen", "instance"]),
    slope=st.sampled_from([0.0, 0.2]),
    pool=st.sampled_from(["Max", "Avg", None]),
)
def test_a_stem_in_groups_of_channels(dims, width, bias, norm, slope, pool):
    def build():
        def of(name):
            return getattr(nn, f"{name}{dims}d")

        options = {
            "cumulative": {"momentum": None},
            "untracked": {"track_running_stats": False},
            "bare": {"affine": False},
            "instance": {"affine": True},
        }.get(norm, {})
        return nn.Sequential(
            of("Conv")(3, width, 3, stride=2, padding=2, dilation=2, bias=bias),
            of("InstanceNorm" if norm == "instance" else "BatchNorm")(width, **options).train(
                norm != "frozen"
            ),
            nn.LeakyReLU(slope, inplace=True) if slope else nn.ReLU(),
            *([of(f"{pool}Pool")(3, 2, 1, ceil_mode=True)] if pool else []),
            MonaiDenseNet(dims, 1, 1, width, 2, (1,)).features.denseblock1,
        )

    plain, lean = pair(build)
    assert paths(lean)["Sequential"] == "grouped"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stem, "SMALL_RESULT", 0)
        for _ in range(2):
            assert_same_step(plain, lean, images((2, 3, 15, 10)[: dims + 2]))


@pytest.mark.parametrize(
    "build",
    [
        lambda: DenseNet(8, (4, 4), 16, drop_rate=0.2, num_classes=3),
        lambda: MonaiDenseNet(2, 3, 2, 16, 8, (4, 4)),
    ],
)
def test_bitwise_applies_no_rule_and_gives_plain_codes_bits(build):
    plain, original = pair(build, "plain", torch.float32)
    lean = convert(original, bitwise=True)
    assert not any(map(rule_of, lean.modules()))
    assert all(x.path == "planned" and "bitwise=True" in x.reason for x in report(lean).findings)
    for _ in range(3):
        assert_same_step(plain, lean, images((4, 3, 64, 64), torch.float32), tolerance=0)
    assert report(lean).plan.recomputed


def test_frozen_weights_and_norms():
    plain, lean = pair()
    for model in (plain, lean):
        model.features.conv0.requires_grad_(False)
        model.features.denseblock1.denselayer2.eval().requires_grad_(False)
        model.features.transition1.norm.momentum = 0.5
    assert_same_step(plain, lean)


@pytest.mark.parametrize("build", [torchvision_net, timm_net])
@pytest.mark.parametrize("hooked", [False, True])
def test_stock_checkpointing_no_longer_updates_statistics_twice(build, hooked):
    plain, _ = pair(build)
    original = build(memory_efficient=True).double()
    original.load_state_dict(plain.state_dict())
    lean = convert(original)
    if hooked:
        lean.features.denseblock1.denselayer1.register_forward_hook(lambda *_: None)
    assert_same_step(plain, lean)
    layer = original.features.denseblock1.denselayer1
    assert getattr(layer, "memory_efficient", False) or layer.grad_checkpointing


@pytest.mark.parametrize("activation", [nn.ReLU, nn.SiLU])
def test_a_reader_may_change_a_blocks_output_in_place(activation):
    def build():
        block = _DenseBlock(2, 3, 2, 4, 0.0)
        block.denselayer1.relu1 = activation()
        return nn.Sequential(block, nn.Identity(), nn.ReLU(inplace=True))

    assert_same_step(*pair(build))
    plain, lean = pair(lambda: build()[0])
    torch.testing.assert_close(
        torch.autograd.grad(lean(images()).relu_().sum(), list(lean.parameters())),
        torch.autograd.grad(plain(images()).relu_().sum(), list(plain.parameters())),
    )


def test_an_activation_that_changes_the_shared_features_is_left_alone():
    def build():
        model = monai_net()
        model.features.denseblock1.denselayer1.layers.norm1 = nn.Identity()
        model.features.pool0 = nn.Conv2d(8, 8, 1)  # its result has negative values
        return model

    plain, lean = pair(build)
    assert paths(lean)["features.denseblock1"] == "planned"
    assert_same_step(plain, lean)


def test_bad_input_raises_the_modules_own_errors():
    _, lean = pair()
    block = lean.features.denseblock1
    with pytest.raises(RuntimeError, match="running_mean should contain 5 elements"):
        block(images((2, 5, 4, 4)))
    with pytest.raises(ValueError, match="expected 4D input"):
        block(images((2, 8, 4)))
    with pytest.raises(RuntimeError, match="type"):
        lean(images(dtype=torch.float32))
    assert lean.eval()(images((0, 3, 18, 18))).shape == (0, 3)
    assert lean.to("meta")(images().to("meta")).shape == (3, 3)


def peak(model, x):
    return profile(lambda: model(x).sum().backward()).peak_bytes


@pytest.mark.parametrize(
    ("build", "shape", "factor"),
    [
        (lambda: DenseNet(8, (6, 6), 32, num_classes=3), (8, 3, 96, 96), 3.5),
        (lambda: MonaiDenseNet(3, 1, 2, 32, 8, (6, 6)), (2, 1, 40, 40, 40), 2.2),
        (lambda: MonaiDenseNet(2, 3, 2, 32, 8, (6, 6), norm="instance"), (8, 3, 96, 96), 2.5),
    ],
)
def test_the_peak_falls_with_the_stem_included(build, shape, factor, monkeypatch):
    monkeypatch.setattr(chunks, "chunk_elements", lambda device: 1 << 15)
    monkeypatch.setattr(stem, "SMALL_RESULT", 0)
    plain, lean = pair(build, dtype=torch.float32)
    x = images(shape, torch.float32)
    assert peak(plain, x) > factor * peak(lean, x)


def test_blocks_that_are_hooked_after_the_conversion_get_plans_of_their_own():
    plain, lean = pair(lambda: DenseNet(8, (6, 6), 32, num_classes=3), dtype=torch.float32)
    for module in lean.modules():
        if isinstance(module, nn.Conv2d):
            module.register_forward_hook(lambda *_: None)
    x = images((8, 3, 96, 96), torch.float32)
    lean(x).sum().backward()
    assert set(paths(lean).values()) == {"replay", "planned"}
    assert peak(plain, x) > 2.2 * peak(lean, x)
