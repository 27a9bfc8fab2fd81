"""Run a large photo through a network whole and in tiles, and draw both memory timelines.

    python -m examples.tiled_photo [--photo FILE] [--width 2048] [--output tiled_photo]

The network finds edges with filters that are written out below, so nothing is downloaded. The
default photo is matplotlib's sample portrait of Grace Hopper (US Navy, public domain).
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from torch import nn

from slimskip import profile, tiled
from slimskip.backends.frameworks import require

cbook, Image = require("matplotlib.cbook", "examples"), require("PIL.Image", "examples")

DIRECTIONS = 16


def edge_network() -> nn.Module:
    """Slopes in 16 directions, smoothed at half size, and summed to the strength of an edge."""
    slopes = nn.Conv2d(3, DIRECTIONS, 5, padding=2, padding_mode="reflect", bias=False)
    smooth = nn.Conv2d(DIRECTIONS, DIRECTIONS, 3, padding=1, groups=DIRECTIONS, bias=False)
    total = nn.Conv2d(DIRECTIONS, 1, 1, bias=False)
    rows, columns = torch.meshgrid(*[torch.arange(-2.0, 3.0)] * 2, indexing="ij")
    bell = torch.exp(-(rows**2 + columns**2) / 4)
    with torch.no_grad():
        for index in range(DIRECTIONS):
            angle = 2 * math.pi * index / DIRECTIONS
            slopes.weight[index] = bell * (rows * math.sin(angle) + columns * math.cos(angle))
        smooth.weight.fill_(1 / 9)
        total.weight.fill_(1 / DIRECTIONS)
    upsample = nn.Upsample(scale_factor=2, mode="bilinear")
    return nn.Sequential(slopes, nn.ReLU(), nn.AvgPool2d(2), smooth, upsample, total).eval()


def read_photo(path: Path | None, width: int) -> torch.Tensor:
    with Image.open(path or cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)) as photo:
        height = round(photo.height * width / photo.width)
        pixels = np.array(photo.convert("RGB").resize((width, height), Image.Resampling.LANCZOS))
    return torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--photo", type=Path, help="an image file of your own")
    parser.add_argument("--width", type=int, default=2048, help="the photo is resized to this")
    parser.add_argument("--tile-size", type=int, default=256)
    parser.add_argument("--output", type=Path, default=Path("tiled_photo"), help="a folder")
    arguments = parser.parse_args(argv)
    if min(arguments.width, arguments.tile_size) < 8:
        parser.error("--width and --tile-size must be at least 8")
    try:
        photo = read_photo(arguments.photo, arguments.width)
    except OSError as error:
        parser.error(f"cannot read the photo: {error}")
    model = edge_network()

    @torch.no_grad()
    def whole() -> torch.Tensor:
        return model(photo)

    def in_tiles() -> torch.Tensor:
        return tiled(model, photo, tile_size=arguments.tile_size)

    expected, found = whole(), in_tiles()  # which also warms both up
    before = profile(whole, name="whole photo")
    after = profile(in_tiles, name=f"tiles of {arguments.tile_size}")
    print(f"Photo of {photo.shape[3]}x{photo.shape[2]} pixels\n\n{before.overlay(after)}\n")
    torch.testing.assert_close(found, expected)
    difference = (found - expected).abs().max()
    print(f"The two results agree: their largest difference is {difference:.1g}.")

    arguments.output.mkdir(parents=True, exist_ok=True)
    for suffix in ("png", "html", "json"):
        before.overlay(after).save(arguments.output / f"memory.{suffix}")
    edges = found[0, 0]
    shades = (1 - edges / edges.max().clamp(min=1e-6)) ** 2
    Image.fromarray((255 * shades).byte().numpy()).save(arguments.output / "edges.png")
    print(f"Wrote memory.png, memory.html, memory.json and edges.png to {arguments.output}")


if __name__ == "__main__":
    main()
