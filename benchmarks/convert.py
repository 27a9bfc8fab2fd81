"""Other libraries' DenseNets before and after `slimskip.convert`."""

from functools import partial
from typing import Any

from benchmarks.harness import Case, Step
from benchmarks.tables import COMPILED_PEER, Table, race
from benchmarks.training import step_of
from slimskip import convert


def build(library: str, kind: str, batch: int) -> tuple[Any, Any]:
    import torch
    import torchvision

    from benchmarks.dense_torch import checkpoint_dense_layers

    torch.manual_seed(0)
    if library == "monai":
        from monai.networks.nets import DenseNet121

        model = DenseNet121(spatial_dims=3, in_channels=1, out_channels=2)
        images = torch.randn(batch, 1, 96, 96, 96)
    else:
        model = torchvision.models.densenet121(memory_efficient=kind == "memory_efficient")
        model = model.to(memory_format=torch.channels_last)
        images = torch.randn(batch, 3, 224, 224).to(memory_format=torch.channels_last)
    if kind == "checkpoint":
        checkpoint_dense_layers(model)
    return convert(model) if kind == "lean" else model, images


def training_step(library: str, kind: str, batch: int, compiles: bool = False) -> Step:
    import torch

    from benchmarks.compiling import compiled

    model, images = build(library, kind, batch)
    call, labels = compiled(model) if compiles else model, torch.randint(2, (batch,))
    return step_of(model, lambda: torch.nn.functional.cross_entropy(call(images), labels))


def _case(library: str, batch: int, kind: str, compiles: bool = False) -> Case:
    options = {"library": library, "kind": kind, "batch": batch, "compiles": compiles}
    return Case(f"{__name__}:training_step", options)


def from_torchvision() -> Table:
    case = partial(_case, "torchvision", 8)
    cases = {kind: case(kind) for kind in ("plain", "lean")}
    cases |= {f"`{kind}`": case(kind) for kind in ("checkpoint", "memory_efficient")}
    cases[COMPILED_PEER] = case("checkpoint", compiles=True)
    return race("torchvision's DenseNet-121, batch 8 of 224x224", cases, rounds=3)


def from_monai() -> Table:
    cases = {kind: _case("monai", 2, kind) for kind in ("plain", "lean")}
    return race("MONAI's DenseNet-121, batch 2 of 96x96x96", cases, rounds=3)


TABLES = {"torchvision": from_torchvision, "monai": from_monai}
