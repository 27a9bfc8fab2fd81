"""Inference on a large image: whole, in exact tiles, and through MONAI's sliding window."""

import itertools

import numpy as np

from benchmarks.harness import Case, Step
from benchmarks.tables import Table, race
from slimskip import tiled

HEIGHT, WIDTH, TILE = 1023, 1025, 128
WIDTHS = (3, 32, 32, 32, 32, 32, 3)
# A result counts as wrong if it is off by more than this share of the largest one.
TOLERANCE = 1e-4


def torch_step(kind: str) -> Step:
    import torch
    from torch import nn

    torch.manual_seed(0)
    convolutions = [nn.Conv2d(a, b, 3, padding=1) for a, b in itertools.pairwise(WIDTHS)]
    model = nn.Sequential(*[part for each in convolutions for part in (each, nn.ReLU())][:-1])
    x = torch.randn(1, 3, HEIGHT, WIDTH)

    @torch.no_grad()
    def step():
        if kind == "channels_last":
            return model(x.contiguous(memory_format=torch.channels_last))
        if kind == "plain":
            return model(x)
        if kind == "monai":
            from monai.inferers import sliding_window_inference

            return sliding_window_inference(x, (TILE, TILE), 1, model)
        return tiled(model, x, tile_size=TILE, progress=False)

    return step


def race_with_errors(title: str, builder: str, rivals: dict[str, dict]) -> Table:
    """Also each case's largest error against the first, and the share of its results that err."""
    cases = {name: Case(builder, each) for name, each in rivals.items()}
    table = race(title, cases)
    table.columns = [*table.columns, "Largest error", "Wrong"]
    exact, *others = (np.asarray(case.build()()) for case in cases.values())
    table.rows[0] += ["", ""]
    for row, result in zip(table.rows[1:], others, strict=True):
        error = np.abs(result - exact) / np.abs(exact).max()
        row += [f"{error.max():.1g}", f"{(error > TOLERANCE).mean():.1%}"]
    return table


def in_torch() -> Table:
    rivals = {
        "plain": {"kind": "plain"},
        "plain, channels-last": {"kind": "channels_last"},
        "tiled": {"kind": "tiled"},
        "MONAI's sliding window": {"kind": "monai"},
    }
    return race_with_errors("Inference on a megapixel", f"{__name__}:torch_step", rivals)


TABLES = {"torch": in_torch}
