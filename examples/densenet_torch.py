"""Train a DenseNet-BC with torch, then set its memory and time beside the plain code's."""

import math
from functools import partial

import densenet_data
import torch
from torch import nn
from tqdm import tqdm

from slimskip.layers.torch import DenseBlock, Transition

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def densenet(in_channels: int, classes: int, layers: int, growth: int, mode: str) -> nn.Module:
    channels = 2 * growth
    modules = [nn.Conv2d(in_channels, channels, 3, padding=1, bias=False)]
    for index in range(3):
        modules.append(DenseBlock(channels, layers, growth, mode=mode))
        channels += layers * growth
        if index < 2:
            modules.append(Transition(channels, channels // 2, mode=mode))
            channels //= 2
    head = [nn.BatchNorm2d(channels), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    model = nn.Sequential(*modules, *head, nn.Linear(channels, classes))
    return model.to(DEVICE, memory_format=torch.channels_last)


def backward(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> float:
    loss = nn.functional.cross_entropy(model(images.to(DEVICE)), labels.to(DEVICE))
    loss.backward()
    return loss.item()


def main() -> None:
    flags = densenet_data.parse_flags(__doc__, depth=100, epochs=2)
    (images, labels), (test_images, test_labels) = (
        (torch.from_numpy(x).permute(0, 3, 1, 2), torch.from_numpy(y))
        for x, y in densenet_data.load(flags.data, flags.size)
    )
    shape = (images.shape[1], int(max(labels.max(), test_labels.max())) + 1)
    torch.manual_seed(0)
    model = densenet(*shape, flags.layers, flags.growth, flags.mode)
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    steps = flags.epochs * math.ceil(len(labels) / flags.batch)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=max(steps, 10))

    for epoch in range(1, flags.epochs + 1):
        progress = tqdm(torch.randperm(len(labels)).split(flags.batch), f"epoch {epoch}")
        for batch in progress:
            loss = backward(model, images[batch], labels[batch])
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
            progress.set_postfix(loss=f"{loss:.3f}", refresh=False)

    model.eval()
    with torch.no_grad():
        scores = torch.cat([model(x.to(DEVICE)).cpu() for x in test_images.split(flags.batch)])
    print(f"held-out accuracy: {(scores.argmax(1) == test_labels).float().mean():.1%}")

    def step(model: nn.Module) -> None:
        backward(model, images[: flags.batch], labels[: flags.batch])
        model.zero_grad()

    rivals = {m: densenet(*shape, flags.layers, flags.growth, m) for m in ("plain", flags.mode)}
    densenet_data.compare({mode: partial(step, rival) for mode, rival in rivals.items()})


if __name__ == "__main__":
    main()
