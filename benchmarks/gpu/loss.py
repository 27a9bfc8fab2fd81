"""The loss without the logits, beside plain code and Liger."""

import importlib.util

import torch
from torch import nn

from benchmarks.gpu.figures import DRY_RUN, case, report
from benchmarks.gpu.measuring import DEVICE, measure, training, use_kernels
from slimskip.backends.algorithms.loss.cross_entropy import Head
from slimskip.backends.torch.loss.head_ops import head_losses


def beside_peers() -> None:
    rows, width, classes = (4, 8, 50) if DRY_RUN else (16384, 1024, 32000)
    features = torch.randn(rows, width, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    weight = (torch.randn(classes, width, device=DEVICE) / 32).bfloat16().requires_grad_()
    targets = torch.randint(classes, (rows,), device=DEVICE)
    scales = torch.full((rows,), 1 / rows, device=DEVICE)
    tensors = [features, weight]
    lean = training(
        lambda: head_losses(features, Head(weight, None), targets, scales, 0.0), tensors
    )
    plain = training(lambda: nn.functional.cross_entropy(features @ weight.T, targets), tensors)
    measure("loss, plain", plain)
    for kernels in (True, False):
        with case(f"loss, lean, kernels {'on' if kernels else 'off'}") as label:
            use_kernels(kernels)
            measure(label, lean)
    if DRY_RUN or importlib.util.find_spec("liger_kernel") is None:
        report(case="loss, Liger", skipped="it needs liger-kernel and a GPU")
        return
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    fused = LigerFusedLinearCrossEntropyLoss()
    measure("loss, Liger", training(lambda: fused(weight, features, targets), tensors))
