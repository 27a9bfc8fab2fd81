"""Fine-tune a pretrained ResNet under a memory budget. It needs timm: `pip install timm`."""

import argparse
from functools import partial

import densenet_data
import timm
import torch
from densenet_torch import DEVICE, backward
from tqdm import tqdm

import slimskip


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="hf_hub:timm/resnet18.a1_in1k", help="a pretrained model of timm")
    add("--budget", default="180MiB", help="the most that a step may take")
    add("--data", default="digits", help="digits, cifar10, its binary archive, or class folders")
    add("--size", type=int, default=128, help="side to which the images are scaled")
    add("--batch", type=int, default=32, help="images in a step")
    add("--steps", type=int, default=60, help="steps of training")
    add("--held-out", type=int, default=500, help="the most images to test on")
    flags = parser.parse_args()
    for name, least in {"size": 32, "batch": 2, "steps": 1, "held_out": 1}.items():
        if getattr(flags, name) < least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")
    return flags


def main() -> None:
    flags = parse_flags()
    (images, labels), (test_images, test_labels) = (
        (torch.from_numpy(x).permute(0, 3, 1, 2), torch.from_numpy(y))
        for x, y in densenet_data.load(flags.data, flags.size)
    )

    def scaled(batch: torch.Tensor) -> torch.Tensor:
        large = torch.nn.functional.interpolate(batch, flags.size, mode="bilinear")
        return large.expand(-1, 3, -1, -1).to(DEVICE).contiguous(memory_format=torch.channels_last)

    torch.manual_seed(0)
    classes = int(max(labels.max(), test_labels.max())) + 1
    model = timm.create_model(flags.model, pretrained=True, num_classes=classes)
    model = model.to(DEVICE, memory_format=torch.channels_last)

    lean = slimskip.convert(model, max_bytes=flags.budget)  # the one line that differs

    first = scaled(images[: flags.batch]), labels[: flags.batch]

    def step(network: torch.nn.Module) -> None:
        backward(network, *first)
        model.zero_grad()

    steps = {"plain": partial(step, model), "budget": partial(step, lean)}
    densenet_data.compare_memory(steps, on_cpu=DEVICE.type == "cpu")
    print(slimskip.conversion.report(lean).plan)

    optimiser = torch.optim.AdamW(lean.parameters(), 1e-3)
    for _ in (progress := tqdm(range(flags.steps), "fine-tuning")):
        batch = torch.randperm(len(labels))[: flags.batch]
        loss = backward(lean, scaled(images[batch]), labels[batch])
        optimiser.step()
        optimiser.zero_grad()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)

    model.eval()  # the original has been trained too
    with torch.no_grad():
        batches = test_images[: flags.held_out].split(flags.batch)
        found = torch.cat([model(scaled(x)).argmax(1).cpu() for x in batches])
    print(f"held-out accuracy: {(found == test_labels[: flags.held_out]).float().mean():.1%}")


if __name__ == "__main__":
    try:
        main()
    except slimskip.BudgetError as error:
        raise SystemExit(f"--budget is too small. {error}") from None
