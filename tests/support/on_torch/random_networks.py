"""Convolutional networks of one to three dimensions, drawn at random."""

import random

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.on_torch.skip_models import Apply

CHANNELS = 4


def u_net(x, down, inner, up, fuse):
    y = up(inner(down(x)))
    # As real U-Nets do for odd sizes: pad or crop the upsampled path to the skip's size.
    gaps = [a - b for a, b in zip(x.shape[2:], y.shape[2:], strict=True)]
    y = F.pad(y, [side for gap in reversed(gaps) for side in (gap // 2, gap - gap // 2)])
    return fuse(torch.cat([x, y], 1))


def random_layer(rng, rank, is_global, depth=0, same_size=False):
    def make(name, *args, **kwargs):
        return getattr(nn, f"{name}{rank}d")(*args, **kwargs)

    def each(*options):
        return tuple(rng.choice(options) for _ in range(rank))

    def conv(*args, **kwargs):
        return make("Conv", CHANNELS, CHANNELS, *args, **kwargs)

    def inner():
        return random_layer(rng, rank, is_global, depth + 1, same_size=True)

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
    if is_global:
        image = tuple(range(2, 2 + rank))
        kinds += [
            lambda: make("InstanceNorm", CHANNELS, affine=True, track_running_stats=depth == 0),
            lambda: nn.GroupNorm(rng.choice([1, 2, 4]), CHANNELS, affine=depth != 1),
            lambda: nn.Sequential(conv(3, padding=1), norm(), nn.LeakyReLU(0.1, inplace=True)),
            lambda: Apply(
                lambda x, f: x * f(x).sigmoid(), nn.Sequential(make("AdaptiveAvgPool", 1), conv(1))
            ),
            lambda: Apply(lambda x: (x - x.mean(image, True)) / (x.std(image, keepdim=True) + 1)),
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


def random_case(seed, is_global=False):
    """A network, an input that it accepts, the result and a tile size.

    If `is_global`, the network is in training mode, and has ops that read the whole image.
    """
    rng = random.Random(seed)
    torch.manual_seed(seed)
    while True:
        rank = rng.choice([1, 1, 2, 2, 3])
        layers = [random_layer(rng, rank, is_global) for _ in range(rng.randint(1, 6 - rank))]
        model = nn.Sequential(*layers).double().train(is_global)
        sizes = [rng.randint(3, [150, 47, 17][rank - 1]) for _ in range(rank)]
        x = torch.randn(rng.randint(1, 2), CHANNELS, *sizes, dtype=torch.float64)
        try:
            with torch.no_grad():
                expected = model(x)
        except (RuntimeError, ValueError):  # the image is too small for this network
            continue
        if 0 < expected.numel() < 200_000 and expected.isfinite().all():
            return model, x, expected, [rng.randint(max(1, n // 6), n // 2 + 1) for n in sizes]
