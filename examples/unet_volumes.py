"""Train a 3-D U-Net under a memory cap that plain code cannot meet, and draw both timelines.

    python -m examples.unet_volumes [--cap 512MiB] [--steps 30] [--output unet_volumes]

It learns to mark the balls in noisy volumes of balls and boxes, which it generates. The cap is
enforced by torch on a GPU, and by Linux on a CPU.
"""

import argparse
import ctypes
import re
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from tqdm import tqdm

import slimskip
from slimskip.backends.sizes import format_bytes, parse_bytes

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BUDGET_SHARE = 0.55  # of the cap; the rest is for the optimiser and the allocator's gaps
M_MMAP_THRESHOLD = -3  # from malloc.h


def convolutions(inputs: int, width: int) -> nn.Module:
    def unit(inputs: int) -> list[nn.Module]:
        norm = nn.InstanceNorm3d(width, affine=True)
        return [nn.Conv3d(inputs, width, 3, padding=1), norm, nn.LeakyReLU(0.1, inplace=True)]

    return nn.Sequential(*unit(inputs), *unit(width))


class Level(nn.Module):
    def __init__(self, inputs: int, width: int, *deeper: int) -> None:
        super().__init__()
        self.down = convolutions(inputs, width)
        self.inner = Level(width, *deeper) if deeper else None
        if deeper:
            self.enlarge = nn.ConvTranspose3d(deeper[0], width, 2, 2)
            self.up = convolutions(2 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skip = self.down(x)
        if self.inner is None:
            return skip
        coarse = self.inner(functional.max_pool3d(skip, 2))
        return self.up(torch.cat([skip, self.enlarge(coarse)], 1))


def volume(shape: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """A noisy volume, and where its balls are. The boxes are half as bright."""
    places = torch.stack(torch.meshgrid(*map(torch.arange, shape), indexing="ij"), -1)
    balls, boxes = torch.zeros(2, *shape, dtype=torch.bool)
    for found, order in [(balls, 2), (boxes, torch.inf)] * 8:
        offsets = places - torch.rand(3) * torch.tensor(shape)
        found |= torch.linalg.vector_norm(offsets, order, -1) < min(shape) / 6
    x = torch.where(balls, 1.0, 0.5 * boxes) + 0.6 * torch.randn(shape)
    return x[None, None].to(DEVICE), balls[None, None].float().to(DEVICE)


def backward(model: nn.Module, x: torch.Tensor, balls: torch.Tensor) -> None:
    model.zero_grad()
    functional.binary_cross_entropy_with_logits(model(x), balls).backward()


def dice(model: nn.Module, x: torch.Tensor, balls: torch.Tensor, budget: int) -> float:
    found = slimskip.tiled(model, x, max_bytes=budget, progress=False) > 0
    return float(2 * (found * balls).sum() / (found.sum() + balls.sum()))


def limit_memory(cap: int) -> None:
    """From now on, the process gets no more than `cap` beyond what it has."""
    if DEVICE.type == "cuda":
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(DEVICE).total_memory
        share = (torch.cuda.memory_reserved() + cap) / total
        torch.cuda.set_per_process_memory_fraction(min(1.0, share))
    elif sys.platform == "linux":
        import resource

        held = int(re.findall(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (held + cap, hard))
    else:
        print("This system cannot enforce the cap.")


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--cap", type=parse_bytes, default="512MiB", help="the memory to allow")
    parser.add_argument("--shape", type=int, nargs=3, default=[96, 64, 64], help="of a volume")
    parser.add_argument("--steps", type=int, default=30, help="steps of training")
    parser.add_argument("--output", type=Path, default=Path("unet_volumes"), help="a folder")
    flags = parser.parse_args()
    if not flags.cap:
        parser.error("--cap needs a size with its unit, such as 512MiB")
    if any(size < 16 or size % 8 for size in flags.shape):
        parser.error("--shape needs three multiples of 8, from 16 on")
    return flags


def main() -> None:
    flags = parse_flags()
    if sys.platform == "linux":  # Give large blocks back, or they would count as room in the cap.
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)
    torch.manual_seed(0)
    model = nn.Sequential(Level(1, 32, 32, 64, 128), nn.Conv3d(32, 1, 1)).to(DEVICE)
    budget, held_out = int(BUDGET_SHARE * flags.cap), volume(flags.shape)

    lean = slimskip.convert(model, max_bytes=budget)  # the one line that differs

    backward(lean, *held_out)  # makes the plan
    limit_memory(flags.cap)
    print(f"{slimskip.conversion.report(lean).plan}\n\nThe cap is now {format_bytes(flags.cap)}.")
    try:
        backward(model, *held_out)
        print("Plain code fits too. Try a larger --shape.")
    except RuntimeError as error:
        print(f"Plain code fails: {error!s:.160}")

    print(f"Dice score before training: {dice(model, *held_out, budget):.2f}", flush=True)
    optimiser = torch.optim.Adam(lean.parameters(), 3e-3)
    for _ in tqdm(range(flags.steps), "training"):
        backward(lean, *volume(flags.shape))
        optimiser.step()
    print(f"Dice score after training: {dice(model, *held_out, budget):.2f}")

    limit_memory(16 * flags.cap)  # to draw what plain code would have needed
    in_slabs = slimskip.profile(lambda: backward(lean, *held_out), name="in slabs")
    plain = slimskip.profile(lambda: backward(model, *held_out), name="plain")
    flags.output.mkdir(parents=True, exist_ok=True)
    plain.overlay(in_slabs).save(flags.output / "memory.png")
    print(f"{plain.overlay(in_slabs)}\nWrote both timelines to {flags.output / 'memory.png'}")


if __name__ == "__main__":
    try:
        main()
    except slimskip.BudgetError as error:
        raise SystemExit(f"--cap is too small for this --shape. {error}") from None
