"""A pickle of each kind of converted model, as the first release wrote it, still opens whole.

The files in `converted_version_1` name the classes below, so those must stay as they are.
"""

from pathlib import Path

import pytest
import torch
from torch import nn

from slimskip import convert, profile
from slimskip.conversion import register_rule, report
from tests.support.on_torch.stored import results

FOLDER = Path(__file__).parent / "converted_version_1"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, 2, 3, padding=1))
            for width in (3, 5)
        )

    def forward(self, x):
        for layer in self.layers:
            x = torch.cat([x, layer(x)], 1)
        return x


class Described(Block):
    pass


class Whole(Block):
    pass


class Custom(Block):
    pass


register_rule(Described, dense_layers=lambda block: block.layers)
register_rule(Whole)
register_rule(Custom, forward=lambda block, mode, x: Block.forward(block, x))


@pytest.mark.parametrize("name", ["timm", "monai", "vovnet", "described", "whole", "custom", "fx"])
def test_a_pickled_converted_model_keeps_its_paths_and_its_numbers(name):
    stored = torch.load(FOLDER / f"{name}.pt", weights_only=False)
    model = stored["model"]
    for found, (part, kind, path) in zip(report(model).findings, stored["findings"], strict=True):
        is_planned_now = kind == "chain block" or (name, kind) == ("whole", "block")
        assert found[:3] == (part, kind, "planned" if is_planned_now else path)
    torch.testing.assert_close(results(model, [stored["x"]]), stored["results"])


@pytest.mark.parametrize(("name", "share"), [("vovnet", 0.9), ("whole", 0.6)])
def test_blocks_that_were_pickled_without_a_plan_get_one(name, share):
    model = torch.load(FOLDER / f"{name}.pt", weights_only=False)["model"].train().double()
    block = next(x for x in model.modules() if type(x).__name__ in ("OsaBlock", "Whole"))
    first = next(each for each in block.modules() if isinstance(each, nn.Conv2d))
    x = torch.randn(8, first.in_channels, 32, 32, dtype=torch.float64)

    def peak(block):
        def step():
            sum(block(x).sum() for _ in range(16)).backward()

        step()
        return profile(step).peak_bytes

    assert peak(block) < share * peak(convert(block, "plain"))
    assert report(model).plan.recomputed
