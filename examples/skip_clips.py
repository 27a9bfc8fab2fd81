"""Flags, clips and reports for the two skip graph examples."""

import argparse

import numpy as np

import slimskip

DIRECTIONS = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])
CLASSES = len(DIRECTIONS)
FRAMES = 4
STAGES = [(16, 1), (16, 1), (16, 1), (32, 2), (32, 2), (32, 2), (64, 4), (64, 4)]  # width, stride


def parse_flags(description):
    parser = argparse.ArgumentParser(
        description=description.partition("\n")[0],
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--steps", type=int, default=30, help="of training, on eight new clips each")
    add("--side", type=int, default=32, help="pixels; a multiple of 4")
    add("--nodes", type=int, default=8, choices=range(3, 9), help="besides the head")
    flags = parser.parse_args()
    if flags.side < 4 or flags.side % 4:
        parser.error(f"--side must be a positive multiple of 4. Received: {flags.side}")
    if flags.steps < 0:
        parser.error(f"--steps must be at least 0. Received: {flags.steps}")
    return vars(flags)


def make_clips(count, side, seed):
    """RGB [count, frames, side, side, 3], optical flow [..., 2] and the direction's index."""
    draw = np.random.default_rng(seed)
    labels = draw.permutation(np.arange(count) % CLASSES)
    clips = draw.normal(0, 0.1, (count, FRAMES, side, side, 5)).astype("float32")
    for clip, direction in zip(clips, DIRECTIONS[labels], strict=True):
        square = np.zeros((side, side, 5), "float32")
        square[: side // 2, : side // 2] = (*draw.random(3), *direction)
        start = draw.integers(side, size=2)
        for time, frame in enumerate(clip):
            frame += np.roll(square, start + time * direction, (0, 1))
    return clips[..., :3], clips[..., 3:], labels


def train(step, steps):
    """Call `step(seed)` for each step, and return the losses."""
    losses = []
    for seed in range(steps):
        losses.append(step(seed))
        if seed % 5 == 0 or seed == steps - 1:
            print(f"step {seed:3d}  loss {losses[-1]:.3f}")
    return losses


def report(gates, rivals):
    """Print the strongest gate, then print and return the peak bytes of each rival's step."""
    source, node = max(gates, key=gates.get)
    print(f"strongest gate: {source} -> {node}, {gates[source, node]:.3f}")
    peaks = {}
    for name, step in rivals.items():
        peaks[name] = slimskip.profile(step, warmup=1).peak_bytes  # tracing is no part of a step
        print(f"{name:10s}  peak {peaks[name] / 2**20:6.1f} MiB")
    return peaks
