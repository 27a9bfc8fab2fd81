"""What `convert` shares, what it reports, and the rules that users add."""

import copy
import functools
import pickle
from types import SimpleNamespace

import pytest
import timm
import torch
import torchvision
from torch import nn
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.densenet import _DenseBlock

from slimskip import SlimskipWarning
from slimskip.conversion import convert, register_rule, report
from slimskip.conversion.torch.classes import Planned
from slimskip.conversion.torch.rules.table import RULES
from slimskip.layers.torch import DenseBlock
from slimskip.layers.torch.skip_concat import SkipConcat
from tests.support.on_torch.convert_tools import (
    OwnBlock,
    assert_same_step,
    images,
    monai_net,
    pair,
    paths,
    step,
    timm_net,
    torchvision_net,
    vovnet,
)


@pytest.fixture(autouse=True)
def rules_restored():
    before = dict(RULES)
    yield
    RULES.clear()
    RULES.update(before)


def test_weights_and_buffers_are_shared_and_the_original_is_untouched():
    model = torchvision_net()
    classes = [type(module) for module in model.modules()]
    lean = convert(model)
    assert [type(module) for module in model.modules()] == classes
    assert not set(model.modules()) & set(lean.modules())
    assert all(isinstance(*each) for each in zip(lean.modules(), classes, strict=True))
    for move in (lambda: None, lean.double, model.float):
        move()
        ours, theirs = (each.state_dict(keep_vars=True) for each in (lean, model))
        assert list(ours) == list(theirs)
        assert all(ours[key] is theirs[key] for key in ours)
    assert lean.state_dict()._metadata == model.state_dict()._metadata
    model.eval()
    assert all(module.training for module in lean.modules())


def test_checkpoints_load_strictly_both_ways():
    lean, other = convert(timm_net()), timm_net()
    lean.load_state_dict(other.state_dict())
    torch.testing.assert_close(lean.state_dict(), other.state_dict())
    timm_net().load_state_dict(lean.state_dict())


def test_an_earlier_optimiser_trains_both():
    reference, _ = pair()
    model = copy.deepcopy(reference)
    optimisers = [torch.optim.SGD(each.parameters(), 0.1) for each in (reference, model)]
    for network, optimiser in zip((reference, convert(model)), optimisers, strict=True):
        step(network, images())
        optimiser.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_a_lean_call_does_not_spoil_a_pending_backward_of_the_original():
    model = torchvision_net().double()
    expected = step(copy.deepcopy(model), images())[2]
    output = model(images())
    convert(model)(images() + 1)
    output.sin().sum().backward()
    torch.testing.assert_close({n: each.grad for n, each in model.named_parameters()}, expected)


@pytest.mark.parametrize(
    ("build", "blocks"),
    [
        (lambda: torchvision.models.densenet121(), 8),
        (lambda: timm.create_model("densenet201"), 8),
    ],
)
def test_full_size_models_are_covered_whole(build, blocks):
    with torch.device("meta"):
        found = report(build())
    assert len(found.converted) == blocks
    assert not found.left
    assert found.findings[0][1:3] == ("stem", "grouped")


class Nested(nn.Module):
    """Reaches its modules in each of the ways that a copy could miss."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(*torchvision_net().features)
        self.again = self.backbone
        self.norm = nn.BatchNorm2d(16)
        self.listed = {"steps": [(self.norm,)]}
        self.closure = lambda x: self.norm(x)
        self.partial = functools.partial(self.normalise, scale=2)
        self.backbone.register_forward_hook(lambda _, __, output: setattr(self, "seen", output))

    def normalise(self, x, scale):
        return scale * self.norm(x)

    def forward(self, x):
        self.again(x)
        return (
            self.listed["steps"][0][0](self.seen)
            + self.closure(self.seen)
            + self.partial(self.seen)
        )


@pytest.mark.parametrize("training", [True, False])
def test_a_backbone_nested_in_a_users_model(training):
    torch.manual_seed(0)
    plain, original = Nested().double(), Nested().double()
    original.load_state_dict(plain.state_dict())
    lean = convert(original.train(not training))
    assert list(paths(lean).values()) == ["grouped", "fused", "fused", "fused"]
    assert lean.again is lean.backbone
    assert_same_step(plain.train(training), lean.train(training))
    assert not hasattr(original, "seen")


class Helped(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Tanh())
        self.norm = nn.BatchNorm2d(4)
        self.helper = SimpleNamespace(model=self, norms=[self.norm])

    def forward(self, x):
        return self.helper.norms[0](self.helper.model.body(x).sin())


@pytest.mark.filterwarnings("ignore:Recomputing saves less")
@pytest.mark.parametrize("training", [True, False])
def test_modules_that_a_helper_object_reaches_follow_the_converted_model(training):
    plain, original = Helped().double(), Helped().double()
    original.load_state_dict(plain.state_dict())
    lean = convert(original.train(not training))
    assert_same_step(plain.train(training), lean.train(training))
    assert_same_step(plain, copy.deepcopy(lean))
    assert {module.training for module in original.modules()} == {not training}


def plan_after_a_step(model, **options):
    lean = convert(model, **options)
    lean(images().float()).sum().backward()
    return report(lean).plan


@pytest.mark.parametrize("build", [torchvision_net, timm_net, monai_net])
def test_a_stock_densenet_is_recorded_only_under_a_budget(build):
    model = build()
    assert not isinstance(convert(model), Planned)
    assert plan_after_a_step(model, max_bytes="1GiB").peak_bytes > 0


@pytest.mark.parametrize("change", ["forward", "last layer", "added layer", "odd block"])
def test_a_densenet_with_anything_of_the_users_is_planned(change):
    class Upsampling(torchvision.models.DenseNet):
        def forward(self, x):
            return nn.functional.interpolate(self.features(x), scale_factor=8).tanh().sin()

    model = torchvision_net()
    if change == "forward":
        model.__class__ = Upsampling
    elif change == "last layer":
        model.features.norm5 = nn.Sequential(nn.Tanh(), nn.GELU())
    elif change == "added layer":
        model.features.add_module("more", nn.BatchNorm2d(model.classifier.in_features))
    else:
        model.features.denseblock1.denselayer1.relu1 = nn.GELU()
    assert plan_after_a_step(model).peak_bytes > 0


def test_feature_extractors_keep_their_taps():
    def build():
        return IntermediateLayerGetter(
            torchvision_net().features, {"relu0": "a", "denseblock1": "b"}
        )

    plain, lean = pair(build)
    assert paths(lean) == {"IntermediateLayerGetter": "planned", "denseblock1": "fused"}
    torch.testing.assert_close(lean(images()), plain(images()))


@pytest.mark.parametrize("build", [timm_net, lambda: vovnet("vovnet39a")])
def test_timms_own_methods_still_work(build):
    plain, lean = pair(build)
    x = images((2, 3, 64, 64))
    options = {"indices": [0, 1], "stop_early": True}
    torch.testing.assert_close(
        lean.forward_intermediates(x, **options), plain.forward_intermediates(x, **options)
    )


def test_converting_again_changes_the_mode():
    plain, lean = pair()
    again = convert(lean, mode="plain")
    assert set(paths(again).values()) == {"plain"}
    assert "fused" in paths(lean).values()
    assert_same_step(plain, convert(again, mode="fast"))


class Overriding(_DenseBlock):
    def forward(self, x):
        return 2 * super().forward(x)


class Renamed(_DenseBlock):
    pass


def test_the_report_says_what_is_left_and_why():
    patched = _DenseBlock(1, 4, 1, 2, 0.0)
    patched.forward = lambda x: x
    model = nn.ModuleDict(
        {
            "renamed": Renamed(1, 4, 1, 2, 0.0),
            "overriding": Overriding(1, 4, 1, 2, 0.0),
            "patched": patched,
            "own": OwnBlock(),
            "ours": DenseBlock(4, 1, 2),
            "hooked": _DenseBlock(1, 4, 1, 2, 0.0),
            "odd": _DenseBlock(1, 4, 1, 2, 0.0),
        }
    )
    model.hooked.denselayer1.conv2.register_forward_hook(lambda *_: None)
    model.odd.denselayer1.norm2 = nn.GroupNorm(1, 2)
    found = report(model)
    assert found == report(convert(model))
    expected = [
        ("renamed", "fused", ""),
        ("overriding", "planned", "overrides `forward`"),
        ("patched", "planned", "patched"),
        ("ours", "left", "already"),
        ("hooked", "planned", "`denselayer1.conv2` has a hook"),
        ("odd", "planned", "GroupNorm"),
    ]
    for finding, (name, path, words) in zip(found.findings, expected, strict=True):
        assert (finding.name, finding.path) == (name, path)
        assert words in finding.reason
    assert str(found).endswith("5 converted, 1 left")


def test_bad_calls_are_refused():
    with pytest.warns(SlimskipWarning, match="Nothing in this ModuleList is converted"):
        convert(nn.ModuleList([nn.Linear(2, 2)]))
    with pytest.raises(ValueError, match="Received: mode='slim'"):
        convert(torchvision_net(), mode="slim")
    with pytest.raises(TypeError, match="Received: model of type OrderedDict"):
        convert(torchvision_net().state_dict())
    with pytest.raises(TypeError, match="`block_type` must be"):
        register_rule(OwnBlock())
    with pytest.raises(TypeError, match="`forward` must be a function"):
        register_rule(OwnBlock, forward="lean")
    with pytest.raises(ValueError, match="Received: both"):
        register_rule(OwnBlock, forward=print, dense_layers=print)
    register_rule(OwnBlock, dense_layers=lambda block: [torch.relu])
    with pytest.raises(TypeError, match="`dense_layers` must give a module"):
        convert(OwnBlock())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_part_is_planned_and_has_its_own_mode():
    model = nn.Sequential(
        _DenseBlock(1, 3, 1, 2, 0.0), torch.jit.script(nn.Sequential(nn.Dropout()))
    )
    lean = convert(model).eval()
    assert paths(lean) == {"0": "fused", "1": "planned"}
    x = images(dtype=torch.float32)
    torch.testing.assert_close(lean(x), model.eval()(x))


def as_skip_concat(block, mode, x):
    return SkipConcat(block.layers, mode=mode)(x)


@pytest.mark.parametrize(
    ("rule", "activation", "path"),
    [
        ({"dense_layers": lambda block: block.layers}, nn.ReLU, "fused"),
        ({"dense_layers": lambda block: [list(each) for each in block.layers]}, nn.GELU, "planned"),
        ({"forward": as_skip_concat}, nn.ReLU, "replay"),
        ({}, nn.ReLU, "planned"),
    ],
)
def test_a_rule_for_a_users_block(rule, activation, path):
    register_rule(OwnBlock, **rule)
    plain, lean = pair(lambda: nn.Sequential(nn.Conv2d(3, 4, 1), OwnBlock(4, activation)))
    assert paths(lean) == {"1": path}
    assert lean[1].mode == plain[1].mode
    assert_same_step(plain, pickle.loads(pickle.dumps(lean)))
    saved = pickle.dumps(lean)
    del RULES[OwnBlock]
    with pytest.raises(RuntimeError, match="register_rule"):
        pickle.loads(saved)


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(3)

    def forward(self, x, extras, *, power):
        return self.norm(x * extras["scale"]).abs() ** power, x.mean()


def test_a_block_with_several_arguments_is_planned_whole():
    register_rule(Conditioned)
    results = [
        step(model, images(), lambda x, model=model: model(x, {"scale": x.cos()}, power=2))
        for model in pair(Conditioned)
    ]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("densenet121", [False, True, True, True]), ("densenet201", [False, False, True, True])],
)
def test_only_small_bottlenecks_are_kept(name, expected):
    with torch.device("meta"):
        lean = convert(getattr(torchvision.models, name)())
    blocks = [module for module in lean.modules() if isinstance(module, _DenseBlock)]
    assert [block._slimskip_keeps_bottlenecks for block in blocks] == expected


@pytest.mark.parametrize(
    ("part", "name", "module"),
    [
        ("", "pool0", nn.MaxPool3d(3, (1, 2, 2), 1)),
        ("", "norm0", nn.InstanceNorm3d(8)),
        ("transition1", "pool", nn.AvgPool3d(2)),
    ],
)
@pytest.mark.filterwarnings("ignore:input's size at dim")
def test_a_step_of_a_higher_rank_mixes_channels_and_is_not_fused(part, name, module):
    def build():
        features = torchvision_net().features[:6]
        setattr(features.get_submodule(part), name, module)
        return features

    plain, lean = pair(build)
    assert paths(lean)[part or "Sequential"] == ("planned" if part else "replay")
    assert_same_step(plain, lean)


def test_a_block_that_is_left_keeps_its_checkpointing():
    model = torchvision_net(memory_efficient=True)
    block = model.features.denseblock1
    block.forward = block.forward
    features = convert(model).features
    assert features.denseblock1.denselayer1.memory_efficient
    assert not features.denseblock2.denselayer1.memory_efficient
