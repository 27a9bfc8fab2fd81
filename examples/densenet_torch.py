"""Set a DenseNet-BC's memory and time beside the plain code's, then train it with torch."""

import math
from collections.abc import Callable

import densenet_data
import torch
from torch import nn
from tqdm import tqdm

from slimskip.backends.torch.kernel_runner import find_obstacle
from slimskip.layers.torch import DenseBlock, Transition


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


DEVICE = best_device()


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


def backward(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    loss = nn.functional.cross_entropy(model(images.to(DEVICE)), labels.to(DEVICE))
    loss.backward()
    return loss.detach()


def describe_device() -> None:
    on_cuda = DEVICE.type == "cuda"
    name = f" ({torch.cuda.get_device_name(DEVICE)})" if on_cuda else ""
    print(f"Device: {DEVICE}{name}, with torch {torch.__version__}", flush=True)
    if DEVICE.type == "cpu":
        densenet_data.mention_unused_gpu("this build of torch does not fit it or its driver")
    obstacle = find_obstacle(DEVICE, "float32")
    if obstacle is None:
        print("Path: slimskip's Triton kernels, which take a while to compile on the first run")
    else:
        print("Path: torch's ops" + (f", since {obstacle.reason}" if on_cuda else ""))


def compare(step_in: Callable[[str], densenet_data.Step], mode: str) -> None:
    describe_device()
    wait = torch.get_device_module(DEVICE).synchronize
    densenet_data.compare(step_in, mode, wait, on_cpu=DEVICE.type == "cpu")


def main() -> None:
    flags = densenet_data.parse_flags(__doc__, depth=100, epochs=2)
    (images, labels), (test_images, test_labels) = (
        (torch.from_numpy(x).permute(0, 3, 1, 2), torch.from_numpy(y))
        for x, y in densenet_data.load(flags.data, flags.size)
    )
    shape = (images.shape[1], int(max(labels.max(), test_labels.max())) + 1)

    def step_in(mode: str) -> densenet_data.Step:
        model = densenet(*shape, flags.layers, flags.growth, mode)
        batch = images[: flags.batch].to(DEVICE), labels[: flags.batch].to(DEVICE)

        def step() -> None:
            backward(model, *batch)
            model.zero_grad()

        return step

    compare(step_in, flags.mode)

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
            progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)

    model.eval()
    with torch.no_grad():
        scores = torch.cat([model(x.to(DEVICE)).cpu() for x in test_images.split(flags.batch)])
    print(f"held-out accuracy: {(scores.argmax(1) == test_labels).float().mean():.1%}")


if __name__ == "__main__":
    main()
