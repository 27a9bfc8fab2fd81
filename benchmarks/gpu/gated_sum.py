"""The gated sum of four terms, on its kernels and without them."""

import torch

from benchmarks.gpu.figures import DRY_RUN, case
from benchmarks.gpu.measuring import DEVICE, measure, training, use_kernels
from slimskip.layers.torch import SkipSum


def beside_peers() -> None:
    shape = (2, 4, 4, 4) if DRY_RUN else (64, 256, 56, 56)
    terms = [torch.randn(shape, device=DEVICE).bfloat16().requires_grad_() for _ in range(4)]
    for mode, kernels in (("plain", False), ("lean", True), ("lean", False)):
        layer = SkipSum([None] * len(terms), mode=mode).to(DEVICE)
        step = training(
            lambda layer=layer: layer(terms).square().mean(), [*terms, *layer.parameters()]
        )
        with case(f"gated sum, {mode}, kernels {'on' if kernels else 'off'}") as label:
            use_kernels(kernels)
            measure(label, step)
