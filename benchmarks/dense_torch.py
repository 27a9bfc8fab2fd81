"""The torch cases of the dense benchmark. The peers are torchvision's own modules."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models.densenet import _DenseBlock, _Transition

from benchmarks.compiling import compiled
from benchmarks.harness import Step
from slimskip.layers.torch import DenseBlock, Transition

OURS = ("lean", "fast")


class CheckpointedBlock(_DenseBlock):
    """`checkpoint` round each whole layer. Like `memory_efficient`, it updates statistics twice."""

    def forward(self, x):
        features = [x]
        for layer in self.values():
            features.append(checkpoint(layer, list(features), use_reentrant=False))
        return torch.cat(features, 1)


def checkpoint_dense_layers(model: nn.Module) -> None:
    for block in model.modules():
        if type(block) is _DenseBlock:
            block.__class__ = CheckpointedBlock


def dense_block(kind: str, channels: int, layers: int, growth: int) -> nn.Module:
    if kind in OURS:
        return DenseBlock(channels, layers, growth, mode=kind)
    block = CheckpointedBlock if kind == "checkpoint" else _DenseBlock
    return block(layers, channels, 4, growth, 0.0, memory_efficient=kind == "memory_efficient")


def densenet_bc(kind: str, layers: int = 16, growth: int = 12) -> nn.Module:
    """DenseNet-BC of depth 6 * layers + 4, for 32x32 images."""
    channels = 2 * growth
    modules: list[nn.Module] = [nn.Conv2d(3, channels, 3, padding=1, bias=False)]
    for index in range(3):
        modules.append(dense_block(kind, channels, layers, growth))
        channels += layers * growth
        if index < 2:
            modules.append((Transition if kind in OURS else _Transition)(channels, channels // 2))
            channels //= 2
    head = [nn.BatchNorm2d(channels), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*modules, *head, nn.Linear(channels, 10))


def training_step(
    kind: str,
    batch: int = 32,
    size: int = 32,
    layers: int = 16,
    compiles: bool = False,
) -> Step:
    torch.manual_seed(0)
    model = densenet_bc(kind, layers).to(memory_format=torch.channels_last)
    images = torch.randn(batch, 3, size, size).contiguous(memory_format=torch.channels_last)
    labels = torch.randint(10, (batch,))
    call = compiled(model) if compiles else model

    def step() -> None:
        model.zero_grad()
        nn.functional.cross_entropy(call(images), labels).backward()

    return step


def block_step(kind: str, layers: int = 16, batch: int = 16, training: bool = True) -> Step:
    """One block on 24 channels of 32x32."""
    torch.manual_seed(0)
    block = dense_block(kind, 24, layers, 12).to(memory_format=torch.channels_last).train(training)
    x = torch.randn(batch, 24, 32, 32).contiguous(memory_format=torch.channels_last)

    def step() -> None:
        block.zero_grad()
        with torch.set_grad_enabled(training):
            output = block(x)
        if training:
            output.mean((2, 3)).square().sum().backward()

    return step
