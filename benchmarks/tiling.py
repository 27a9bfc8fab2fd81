"""Inference on a large image: whole, in exact tiles, and through MONAI's sliding window.

python -m benchmarks.tiling [torch] [scaling] [tensorflow] [--only memory|time]
"""

import argparse
import itertools
import re
import statistics
import timeit

import numpy as np

from benchmarks.harness import Case, Step, peak_mib, step_seconds
from slimskip import profile, tiled

HEIGHT, WIDTH, TILE = 1023, 1025, 128
WIDTHS = (3, 32, 32, 32, 32, 32, 3)
# A result counts as wrong if it is off by more than this share of the largest one.
TOLERANCE = 1e-4
MIB = 2**20


def torch_step(kind: str, height: int = HEIGHT, width: int = WIDTH, budget: int = 0) -> Step:
    import torch
    from torch import nn

    torch.manual_seed(0)
    convolutions = [nn.Conv2d(a, b, 3, padding=1) for a, b in itertools.pairwise(WIDTHS)]
    model = nn.Sequential(*[part for each in convolutions for part in (each, nn.ReLU())][:-1])
    x = torch.randn(1, 3, height, width)

    @torch.no_grad()
    def step():
        if kind == "channels_last":
            return model(x.contiguous(memory_format=torch.channels_last))
        if kind == "plain":
            return model(x)
        if kind == "monai":
            from monai.inferers import sliding_window_inference

            return sliding_window_inference(x, (TILE, TILE), 1, model)
        size = {"max_bytes": budget} if budget else {"tile_size": TILE}
        return tiled(model, x, progress=False, **size)

    return step


def keras_step(kind: str) -> Step:
    import keras
    import tensorflow as tf

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Conv2D(n, 3, padding="same", activation="relu") for n in WIDTHS[1:-1]]
    last = keras.layers.Conv2D(WIDTHS[-1], 3, padding="same")
    model = keras.Sequential([keras.Input((None, None, 3)), *layers, last])
    x = tf.constant(np.random.default_rng(0).standard_normal((1, HEIGHT, WIDTH, 3), "float32"))
    graph = tf.function(model)
    if kind == "plain":
        return lambda: graph(x)
    return lambda: tiled(model, x, tile_size=TILE, progress=False)


def errors(cases: dict[str, Case]) -> dict[str, str]:
    """Each case's largest error against the first, and the share of its results that are wrong."""
    results = {name: np.asarray(case.build()()) for name, case in cases.items()}
    exact = next(iter(results.values()))
    relative = {name: np.abs(y - exact) / np.abs(exact).max() for name, y in results.items()}
    return {name: f"{e.max():.1g} | {(e > TOLERANCE).mean():.1%}" for name, e in relative.items()}


def table(title: str, cases: dict[str, Case], only: str | None, rounds: int) -> None:
    env = {"KERAS_BACKEND": "tensorflow"}
    columns = {}
    if only != "time":
        columns["Peak MiB"] = {
            name: f"{peak_mib(case, env=env):.1f}" for name, case in cases.items()
        }
    if only != "memory":
        seconds = step_seconds(cases, rounds=rounds, env=env)
        columns["Seconds"] = {name: f"{taken:.2f}" for name, taken in seconds.items()}
    if only != "time":
        columns["Largest error | Wrong"] = errors(cases)
    header = " | ".join(columns)
    print(f"\n{title}\n\n| | {header} |\n|---|{re.sub(r'[^|]+', '--:', header)}|")
    for name in cases:
        print(f"| {name} | {' | '.join(column[name] for column in columns.values())} |", flush=True)


def scaling(only: str | None) -> None:
    """Ten times the pixels, in this process and with the allocator as users have it."""
    import torch

    torch.set_num_threads(1)
    print("\ntorch: ten times the pixels\n\n| | MiB beyond the result | Seconds |\n|---|--:|--:|")
    for kind, height, width, rounds in (
        ("plain", HEIGHT, WIDTH, 3),
        ("tiled", HEIGHT, WIDTH, 3),
        ("tiled", 3235, 3241, 1),
    ):
        torch_step(kind, 200, 200)()  # a warm-up
        step, memory, seconds = torch_step(kind, height, width), "-", "-"
        if only != "time":
            memory = f"{(profile(step).peak_bytes - height * width * 3 * 4) / MIB:.1f}"
        if only != "memory":
            seconds = f"{statistics.median(timeit.repeat(step, number=1, repeat=rounds)):.2f}"
        print(f"| {kind}, {height}x{width} | {memory} | {seconds} |", flush=True)


def main() -> None:
    parts = ["torch", "scaling", "tensorflow"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts, help=f"any of {', '.join(parts)}")
    parser.add_argument("--only", choices=["memory", "time"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if not set(arguments.parts) <= set(parts):
        parser.error(f"the parts are {', '.join(parts)}")

    def case(builder: str, kind: str, **options: int) -> Case:
        return Case(f"benchmarks.tiling:{builder}_step", {"kind": kind, **options})

    def show(title: str, cases: dict[str, Case]) -> None:
        table(title, cases, arguments.only, arguments.rounds)

    if "torch" in arguments.parts:
        cases = {
            "whole image": case("torch", "plain"),
            "whole image, channels last": case("torch", "channels_last"),
            f"`tile_size={TILE}`": case("torch", "tiled"),
            "`max_bytes` of 32 MiB": case("torch", "tiled", budget=32 * MIB),
            f"MONAI, windows of {TILE}": case("torch", "monai"),
        }
        show(f"torch: six 3x3 convolutions on 1x3x{HEIGHT}x{WIDTH}", cases)
    if "scaling" in arguments.parts:
        scaling(arguments.only)
    if "tensorflow" in arguments.parts:
        cases = {
            "whole image, graph": case("keras", "plain"),
            f"`tile_size={TILE}`": case("keras", "tiled"),
        }
        show(f"Keras on TensorFlow: the same network on 1x{HEIGHT}x{WIDTH}x3", cases)


if __name__ == "__main__":
    main()
