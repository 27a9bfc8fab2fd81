"""The torch models whose plans are recorded. A new one is a line in `CASES`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import slimskip
from tests.support.on_torch import families


class GatedLoop(nn.Module):
    """A hand-written recurrence, whose steps share their weights."""

    def __init__(self) -> None:
        super().__init__()
        self.cell, self.head = nn.GRUCell(32, 32), nn.Linear(32, 200)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        state, loss = None, 0
        for x in inputs:
            state = self.cell(x, state)
            loss = loss + self.head(state).logsumexp(1).mean()
        return loss


def volume_network() -> nn.Module:
    def unit(channels: int) -> nn.Module:
        return nn.Sequential(
            nn.Conv3d(channels, 16, 3, padding=1), nn.InstanceNorm3d(16), nn.ReLU()
        )

    return nn.Sequential(unit(1), unit(16), unit(16), nn.Conv3d(16, 2, 1))


def with_input(build: Callable[[], nn.Module], *shape: int) -> Callable[[], Any]:
    return lambda: (build(), (torch.randn(shape),), {})


BUILDERS = families.FAMILIES | {
    "torchvision DenseNet": families.vision(
        "torchvision.models", "DenseNet", families.IMAGES, growth_rate=12, block_config=(4, 4)
    ),
    "hand-written loop": with_input(GatedLoop, 20, 64, 32),
    "hand-written 3-D network": with_input(volume_network, 1, 1, 64, 32, 32),
}
# Each has a builder's name, and the arguments of `prepare`.
CASES: list[tuple[str, dict[str, Any]]] = [
    *((name, {"mode": "lean"}) for name in BUILDERS),
    ("torchvision EfficientNet", {"mode": "fast"}),
    ("timm ViT", {"mode": "fast"}),
    ("transformers Llama", {"mode": "fast"}),
    ("timm ConvNeXt", {"mode": "lean", "autocast": True}),
    ("transformers Llama", {"mode": "lean", "autocast": True}),
    ("timm ViT", {"max_bytes": "40MiB"}),
    ("transformers GPT-2", {"max_bytes": "5MiB"}),
    ("diffusers UNet", {"max_bytes": "16MiB"}),
    ("hand-written 3-D network", {"max_bytes": "16MiB"}),  # in slabs
]


def prepare(
    name: str, *, autocast: bool = False, **goal: Any
) -> tuple[nn.Module, Callable[[], None]]:
    """The converted model, and its training step."""
    torch.manual_seed(0)
    model, args, kwargs = BUILDERS[name]()
    lean = slimskip.convert(model, **goal)

    def step() -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = sum(each.sum() for each in families.outputs_of(lean(*args, **kwargs)))
        loss.backward()
        lean.zero_grad()

    return lean, step
