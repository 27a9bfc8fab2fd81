"""Tiles give the whole image's result, in float64, for networks drawn at random and real ones."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from slimskip.layers.torch import DenseBlock, Transition
from slimskip.layers.torch.skip_concat import SkipConcat
from slimskip.layers.torch.skip_graph import Edge, Node, SkipGraph
from slimskip.layers.torch.skip_sum import SkipSum
from slimskip.tiling import tiled
from tests.support.on_torch.random_networks import random_case
from tests.support.on_torch.skip_models import Apply


def assert_tiles_match(model, x, tile_size):
    """Returns the shapes of the real tiles."""
    shapes = []

    def spy(tile):
        if type(tile) is torch.Tensor:
            shapes.append(tuple(tile.shape))
        return model(tile)

    with torch.no_grad():
        expected = model(x.clone())
    result = tiled(spy, x, tile_size=tile_size)
    torch.testing.assert_close(result, expected, rtol=1e-11, atol=1e-11)
    return shapes


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=100, phases=[Phase.generate])  # a smaller seed is no simpler
@given(st.integers(0, 2**31))
def test_random_networks(seed):
    model, x, _, tile_size = random_case(seed)
    assert_tiles_match(model, x, tile_size)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_most_random_networks_are_really_cut():
    cases = [random_case(seed) for seed in range(20)]
    counts = [len(assert_tiles_match(model, x, size)) for model, x, _, size in cases]
    assert sum(count > 1 for count in counts) >= 15


@pytest.mark.parametrize("size", [(1, 1), (1, 40), (5, 7), (16, 16), (17, 16), (37, 53)])
def test_any_size(size):
    model = nn.Sequential(nn.Conv2d(2, 3, 3, 2, 1), nn.ReLU(), nn.ConvTranspose2d(3, 2, 4, 2, 1))
    assert_tiles_match(model.double(), torch.randn(1, 2, *size, dtype=torch.float64), 16)


def test_halo_is_no_larger_than_needed_and_tile_size_leaves_it_out():
    model = nn.Sequential(*[nn.Conv2d(2, 2, 3, padding=1) for _ in range(6)]).double()
    shapes = assert_tiles_match(model, torch.randn(1, 2, 96, 128, dtype=torch.float64), 32)
    assert shapes == [(1, 2, 32 + 12, 32 + 12)] * 12


def test_resnet_trunk():
    models = pytest.importorskip("torchvision.models")
    trunk = nn.Sequential(*list(models.resnet18().children())[:-2]).double().eval()
    shapes = assert_tiles_match(trunk, torch.randn(1, 3, 1031, 37, dtype=torch.float64), 256)
    assert len(shapes) > 2 and shapes[0][2] < 800


@pytest.mark.parametrize("name", ["convnext_atto", "mobilenetv2_035", "tf_efficientnet_lite0"])
def test_timm_feature_pyramids(name):
    timm = pytest.importorskip("timm")
    model = timm.create_model(name, features_only=True, out_indices=(0, 1)).double().eval()
    assert len(assert_tiles_match(model, torch.randn(1, 3, 331, 37, dtype=torch.float64), 96)) > 2


def test_valid_u_net_with_centre_crops():
    def forward(x, first, inner, up):
        skip = first(x)
        y = up(inner(F.max_pool1d(skip, 2)))
        start = (skip.shape[-1] - y.shape[-1]) // 2
        return skip[..., start : start + y.shape[-1]] * y

    parts = nn.Conv1d(1, 2, 3), nn.Conv1d(2, 2, 5), nn.ConvTranspose1d(2, 2, 2, 2)
    x = torch.randn(1, 1, 101, dtype=torch.float64)
    assert len(assert_tiles_match(Apply(forward, *parts).double(), x, 8)) > 8


def shuffle_by_hand(x):
    n, _, h, w = x.shape
    return x.view(n, 1, 2, 2, h, w).permute(0, 1, 4, 2, 5, 3).reshape(n, 1, 2 * h, 2 * w)


def add_to_some_channels(x):
    y = x * 2
    y[:, :2] += F.avg_pool2d(x[:, 2:], 5, 1, 2)
    return y


def pad_to_stride(x):
    h, w = x.shape[2:]
    y = F.pixel_unshuffle(F.pad(x, (0, -w % 4, 0, -h % 4), "reflect"), 4)
    return F.pixel_shuffle(F.avg_pool2d(y, 3, 1, 1), 4)[..., :h, :w]


FUNCTIONS = {
    "shuffle_by_hand": shuffle_by_hand,
    "write_through_a_view": add_to_some_channels,
    "pad_to_stride": pad_to_stride,
    "write_into_input": lambda x: x.mul_(2),
    "transposed_result": lambda x: x.transpose(2, 3),
    "channel_statistics": lambda x: F.normalize(x - x.mean(1, keepdim=True)).softmax(1),
    "argmax": lambda x: x.argmax(1),
    "gated": lambda x: F.glu(x, 1) * x.chunk(2, 1)[0].sigmoid(),
    "reordered_channels": lambda x: x[:, [2, 1, 0]].flip(1),
    "stacked": lambda x: torch.stack([x, x.relu()]).sum(0),
    "zero_channels": lambda x: torch.cat([x, x.new_zeros(x.shape), torch.ones_like(x)], 1),
    "noise_level_map": lambda x: torch.cat(
        [x, x.new_ones(2, 1, 1, 1).repeat(1, 1, *x.shape[2:])], 1
    ),
    "resized_to_a_size": lambda x: F.interpolate(x, [2 * n for n in x.shape[2:]], mode="bilinear"),
    "antialiased": lambda x: F.interpolate(x, scale_factor=0.5, mode="bicubic", antialias=True),
    "unused_global_value": lambda x: (x.mean(), x + 1)[1],
    "several_results": lambda x: {"fine": x, "coarse": (F.max_pool2d(x, 2), F.avg_pool2d(x, 3))},
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functional_code(name):
    x = torch.randn(2, 4, 41, 47, dtype=torch.float64)
    original = x.clone()
    assert len(assert_tiles_match(FUNCTIONS[name], x, 12)) > 3
    assert torch.equal(x, original)


@pytest.mark.parametrize(("rank", "mode"), [(1, "lean"), (2, "lean"), (2, "fast"), (3, "lean")])
def test_dense_block_and_transition(rank, mode):
    block = DenseBlock(3, 2, 2, spatial_dims=rank, mode=mode, dropout=0.5)
    model = nn.Sequential(block, Transition(7, 2, spatial_dims=rank, mode=mode)).double().eval()
    x = torch.randn(1, 3, *[29, 11, 5][:rank], dtype=torch.float64)
    assert len(assert_tiles_match(model, x, 6)) > 2
    assert block.mode == mode


@pytest.mark.parametrize("mode", ["lean", "fast"])
def test_skip_layers(mode):
    def conv(channels=2, size=3):
        return nn.Conv2d(channels, 2, size, padding="same")

    def adapter():
        return nn.Sequential(conv(2, 1), nn.BatchNorm2d(2), nn.AvgPool2d(2))

    nodes = {
        "a": Node(conv(), [Edge("x")]),
        "b": Node(conv(2, 5), [Edge("x", adapter(), gated=True), Edge("a", adapter(), gated=True)]),
        "out": Node(conv(4), [Edge("a", adapter()), Edge("b")], merge="concat"),
    }
    model = nn.Sequential(
        Apply(lambda x, f: f([x, x]), SkipSum([conv(), None], gate="softmax", mode=mode)),
        SkipGraph(inputs=["x"], outputs=["out"], nodes=nodes, mode=mode),
        SkipConcat([conv(), conv(4)], mode=mode),
    )
    x = torch.randn(1, 2, 61, 59, dtype=torch.float64)
    assert len(assert_tiles_match(model.double().eval(), x, 16)) > 3
    assert model[1].mode == mode
