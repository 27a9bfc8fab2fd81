"""The torch cases of the conversion benchmark."""

import torch
from torch import nn

from benchmarks.harness import Step
from slimskip.conversion import convert


def _network(family: str, memory_efficient: bool) -> nn.Module:
    if family == "torchvision":
        import torchvision

        return torchvision.models.densenet121(memory_efficient=memory_efficient)
    if family.startswith("monai"):
        from monai.networks.nets import DenseNet121

        norm = "instance" if family == "monai_instance" else "batch"
        return DenseNet121(spatial_dims=3, in_channels=1, out_channels=2, norm=norm)
    import timm

    model = timm.create_model(family)
    model.set_grad_checkpointing(memory_efficient)
    return model


def training_step(kind: str, family: str, shape: list[int], channels_last: bool = True) -> Step:
    """Forward and backward. The weights' gradients are made anew, and so count in the peak."""
    torch.manual_seed(0)
    model, images = _network(family, kind == "memory_efficient"), torch.randn(shape)
    if channels_last:
        layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
        model, images = model.to(memory_format=layout), images.to(memory_format=layout)
    if kind in ("lean", "fast"):
        model = convert(model, mode=kind)
    labels = torch.randint(2, shape[:1])

    def step() -> None:
        nn.functional.cross_entropy(model(images), labels).backward()
        model.zero_grad()

    return step
