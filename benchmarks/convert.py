"""Other libraries' DenseNets before and after `slimskip.convert`."""

from functools import partial

from benchmarks.harness import Case, Step
from benchmarks.tables import Table, race
from slimskip import convert


def training_step(library: str, kind: str) -> Step:
    """Forward and backward. The weights' gradients are made anew, and so count in the peak."""
    import torch
    import torchvision
    from monai.networks.nets import DenseNet121

    torch.manual_seed(0)
    if library == "monai":
        model = DenseNet121(spatial_dims=3, in_channels=1, out_channels=2)
        images = torch.randn(2, 1, 96, 96, 96)
    else:
        model = torchvision.models.densenet121(memory_efficient=kind == "memory_efficient")
        model = model.to(memory_format=torch.channels_last)
        images = torch.randn(8, 3, 224, 224).to(memory_format=torch.channels_last)
    if kind == "lean":
        model = convert(model)
    labels = torch.randint(2, images.shape[:1])

    def step() -> None:
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        model.zero_grad()

    return step


def in_torch(title: str, library: str, *names: str) -> Table:
    cases = {
        name: Case(f"{__name__}:training_step", {"library": library, "kind": name.strip("`")})
        for name in ("plain", "lean", *names)
    }
    return race(title, cases, rounds=3)


TABLES = {
    "torchvision": partial(
        in_torch,
        "torchvision's DenseNet-121, batch 8 of 224x224",
        "torchvision",
        "`memory_efficient`",
    ),
    "monai": partial(in_torch, "MONAI's DenseNet-121, batch 2 of 96x96x96", "monai"),
}
