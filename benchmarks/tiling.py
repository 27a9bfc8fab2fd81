"""Inference on a large image: whole, in exact tiles, and through MONAI's sliding window."""

import itertools
import os
import statistics
import timeit

import numpy as np

from benchmarks.harness import Case, Step
from benchmarks.tables import ON_TENSORFLOW, Table, race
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


def race_with_errors(title: str, builder: str, rivals: dict[str, dict]) -> Table:
    """Also each case's largest error against the first, and the share of its results that err."""
    os.environ.update(ON_TENSORFLOW)
    cases = {name: Case(builder, each) for name, each in rivals.items()}
    table = race(title, cases, rounds=7)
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
        "tiled, `max_bytes` of 32 MiB": {"kind": "tiled", "budget": 32 * MIB},
        "MONAI's sliding window": {"kind": "monai"},
    }
    return race_with_errors("Inference on a megapixel, torch", f"{__name__}:torch_step", rivals)


def in_keras() -> Table:
    rivals = {"plain": {"kind": "plain"}, "tiled": {"kind": "tiled"}}
    return race_with_errors(
        "Inference on a megapixel, Keras on TensorFlow", f"{__name__}:keras_step", rivals
    )


def scaling() -> Table:
    """In this process, and with the allocator as users have it."""
    import torch

    torch.set_num_threads(1)
    rows = []
    for kind, height, width, rounds in (
        ("plain", HEIGHT, WIDTH, 3),
        ("tiled", HEIGHT, WIDTH, 3),
        ("tiled", 3235, 3241, 1),
    ):
        torch_step(kind, 200, 200)()  # a warm-up
        step = torch_step(kind, height, width)
        memory = (profile(step).peak_bytes - height * width * 3 * 4) / MIB
        seconds = statistics.median(timeit.repeat(step, number=1, repeat=rounds))
        rows.append([f"{kind}, {height}x{width}", f"{memory:.1f}", f"{seconds:.2f}"])
    title = "Ten times the pixels, with the default allocator, torch"
    return Table(title, ["", "MiB beyond the result", "Seconds"], rows)


TABLES = {"torch": in_torch, "keras": in_keras, "scaling": scaling}
