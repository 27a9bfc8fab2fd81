"""Synthetic clips for the skip graph examples: a square drifts up, down, left or right."""

import numpy as np

DIRECTIONS = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])
CLASSES = len(DIRECTIONS)
FRAMES = 4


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
