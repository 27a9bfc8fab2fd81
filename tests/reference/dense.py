"""The dense block and the transition as a textbook gives them, in float64 NumPy.

Features are [batch, *spatial, channels] and kernels [*size, in, out]. Each step returns its result
and a function that maps the result's gradient to the input's.
"""

import itertools
from dataclasses import dataclass, field

import numpy as np


@dataclass
class Stage:
    kernel: np.ndarray
    dilation: tuple
    slope: float
    bias: np.ndarray | None = None
    gamma: np.ndarray | None = None  # None: no norm
    beta: np.ndarray | None = None
    mean: np.ndarray | None = None  # None: the batch's statistics
    variance: np.ndarray | None = None
    eps: float = 0.0
    gradients: dict = field(default_factory=dict)
    measured: tuple | None = None


def normalise(x, stage):
    if stage.gamma is None:
        return x, lambda d: d
    axes = tuple(range(x.ndim - 1))
    mean, variance = stage.mean, stage.variance
    if stage.mean is None:
        mean, variance = stage.measured = x.mean(axes), x.var(axes)
    deviation = np.sqrt(variance + stage.eps)
    unit = (x - mean) / deviation

    def back(d):
        stage.gradients.update(gamma=(d * unit).sum(axes), beta=d.sum(axes))
        if stage.mean is None:
            d = d - d.mean(axes) - unit * (d * unit).mean(axes)
        return d * stage.gamma / deviation

    return unit * stage.gamma + stage.beta, back


def activate(x, stage):
    factor = np.where(x > 0, 1.0, stage.slope)
    return x * factor, lambda d: d * factor


def convolve(x, stage):
    size, spatial, axes = stage.kernel.shape[:-2], x.shape[1:-1], list(range(x.ndim - 1))
    reaches = [(n - 1) * gap for n, gap in zip(size, stage.dilation, strict=True)]
    padded = np.pad(x, [(0, 0), *[(r // 2, r - r // 2) for r in reaches], (0, 0)])

    def window(starts):
        return (slice(None), *[slice(s, s + n) for s, n in zip(starts, spatial, strict=True)])

    taps = {
        tap: window(np.multiply(tap, stage.dilation))
        for tap in itertools.product(*map(range, size))
    }
    y = sum(padded[where] @ stage.kernel[tap] for tap, where in taps.items())

    def back(d):
        kernel, source = np.zeros_like(stage.kernel), np.zeros_like(padded)
        for tap, where in taps.items():
            kernel[tap] = np.tensordot(padded[where], d, (axes, axes))
            source[where] += d @ stage.kernel[tap].T
        stage.gradients["kernel"] = kernel
        if stage.bias is not None:
            stage.gradients["bias"] = d.sum(tuple(axes))
        return source[window([r // 2 for r in reaches])]

    return y if stage.bias is None else y + stage.bias, back


def run_stages(x, stages):
    backs = []
    for stage, step in itertools.product(stages, (normalise, activate, convolve)):
        x, back = step(x, stage)
        backs.append(back)

    def back(d):
        for step in reversed(backs):
            d = step(d)
        return d

    return x, back


def block(x, layers, keep_input=True, masks=None):
    """`layers` holds a list of stages each; `masks` the factors of each layer's dropout."""
    hidden = 0 if keep_input else x.shape[-1]
    steps = []
    for stages, mask in zip(layers, masks or [1.0] * len(layers), strict=True):
        new, step = run_stages(x, stages)
        steps.append((x.shape[-1], mask, step))
        x = np.concatenate([x, new * mask], -1)

    def back(d):
        d = np.concatenate([np.zeros_like(x[..., :hidden]), d], -1)
        for channels, mask, step in reversed(steps):
            d = d[..., :channels] + step(d[..., channels:] * mask)
        return d

    return x[..., hidden:], back


def transition(x, stage):
    y, step = run_stages(x, [stage])
    corners = [
        (slice(None), *[slice(c, n - n % 2, 2) for c, n in zip(corner, y.shape[1:-1], strict=True)])
        for corner in itertools.product((0, 1), repeat=y.ndim - 2)
    ]

    def back(d):
        spread = np.zeros_like(y)
        for corner in corners:
            spread[corner] = d / len(corners)
        return step(spread)

    return sum(y[corner] for corner in corners) / len(corners), back
