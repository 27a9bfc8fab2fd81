"""Tiles give the whole image's result, in float64, for networks drawn at random and real ones."""

import random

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
from tests.support.on_torch.skip_models import Apply

CHANNELS = 4


def u_net(x, down, inner, up, fuse):
    y = up(inner(down(x)))
    # As real U-Nets do for odd sizes: pad or crop the upsampled path to the skip's size.
    gaps = [a - b for a, b in zip(x.shape[2:], y.shape[2:], strict=True)]
    y = F.pad(y, [side for gap in reversed(gaps) for side in (gap // 2, gap - gap // 2)])
    return fuse(torch.cat([x, y], 1))


def random_layer(rng, rank, depth=0, same_size=False):
    def make(name, *args, **kwargs):
        return getattr(nn, f"{name}{rank}d")(*args, **kwargs)

    def each(*options):
        return tuple(rng.choice(options) for _ in range(rank))

    def conv(*args, **kwargs):
        return make("Conv", CHANNELS, CHANNELS, *args, **kwargs)

    def inner():
        return random_layer(rng, rank, depth + 1, same_size=True)

    def norm():
        layer = make("BatchNorm", CHANNELS)
        layer.running_mean.normal_()
        return layer

    linear = ["linear", "bilinear", "trilinear"][rank - 1]
    border = rng.choice(["zeros", "reflect", "replicate"])
    kinds = [
        lambda: conv(each(1, 2, 3, 4), padding="same", dilation=each(1, 2), padding_mode=border),
        lambda: conv(3, padding=1, groups=rng.choice([2, 4])),
        lambda: nn.Sequential(norm(), rng.choice([nn.GELU, nn.PReLU, nn.Tanh, nn.Mish])()),
        lambda: Apply(lambda x, f: f(x.movedim(1, -1)).movedim(-1, 1), nn.Linear(4, 4)),
    ]
    if depth < 2:
        kinds += [
            lambda: Apply(lambda x, f, g: f(x).add_(g(x)), inner(), inner()),
            lambda: Apply(
                u_net,
                rng.choice([make("MaxPool", 2), conv(3, 2, 1)]),
                inner(),
                rng.choice(
                    [
                        make("ConvTranspose", CHANNELS, CHANNELS, 2, 2),
                        nn.Upsample(scale_factor=2, mode=rng.choice(["nearest", linear])),
                    ]
                ),
                make("Conv", 2 * CHANNELS, CHANNELS, 1),
            ),
        ]
    if not same_size:
        pads = [rng.randint(0, 3) for _ in range(2 * rank)]
        modes = ["nearest", "nearest-exact", linear] + ["bicubic"] * (rank == 2)
        mode, pad_mode = rng.choice(modes), rng.choice(["constant", "reflect", "replicate"])
        crop = [slice(rng.randint(0, 2), rng.choice([None, -1]), step) for step in each(1, 1, 2)]
        kinds += [
            lambda: conv(each(1, 2, 3, 5), each(1, 2, 3), each(0, 1, 2), each(1, 2)),
            lambda: make("MaxPool", 3, each(1, 2), each(0, 1), each(1, 2), ceil_mode=depth == 0),
            lambda: make("AvgPool", each(2, 3), 2, each(0, 1), *(rng.random() < 0.5 for _ in "ab")),
            lambda: make(
                "ConvTranspose",
                *(CHANNELS, CHANNELS, each(1, 2, 3, 4), each(2, 3), each(0, 1), each(0, 1)),
                dilation=each(1, 2),
            ),
            lambda: nn.Upsample(scale_factor=each(0.5, 1.5, 2.0, 3.0), mode=mode),
            lambda: Apply(lambda x: F.pad(x, pads, pad_mode)),
            lambda: Apply(lambda x: x[(..., *crop)]),
            lambda: Apply(lambda x: x.repeat_interleave(2, -1)),
        ]
        if rank == 2:
            kinds.append(lambda: nn.Sequential(nn.Conv2d(4, 16, 3), nn.PixelShuffle(2)))
    return rng.choice(kinds)()


def random_case(seed):
    """A network, an input that it accepts, and the result."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    while True:
        rank = rng.choice([1, 1, 2, 2, 3])
        layers = [random_layer(rng, rank) for _ in range(rng.randint(1, 6 - rank))]
        model = nn.Sequential(*layers).double().eval()
        sizes = [rng.randint(3, [150, 47, 17][rank - 1]) for _ in range(rank)]
        x = torch.randn(rng.randint(1, 2), CHANNELS, *sizes, dtype=torch.float64)
        try:
            with torch.no_grad():
                expected = model(x)
        except RuntimeError:  # the image is too small for this network
            continue
        if 0 < expected.numel() < 200_000 and expected.isfinite().all():
            return model, x, expected, [rng.randint(max(1, n // 6), n // 2 + 1) for n in sizes]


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
