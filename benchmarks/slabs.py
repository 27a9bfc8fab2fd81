"""MONAI's U-Nets in slabs, in training and at inference."""

import functools
from typing import Any

import numpy as np

from benchmarks.harness import Case, Step, peaks_mib
from benchmarks.tables import COMPILED_PEER, Table, mebibytes, race
from benchmarks.tiling import race_with_errors
from benchmarks.training import checkpoint_blocks, step_of
from slimskip import convert, tiled

MIB = 2**20
VOLUME, TEN_VOLUMES = (96, 64, 64), (208, 144, 132)
# Each has a title, MONAI's class and its arguments, a batch's shape, and a budget in MiB.
FAMILIES: dict[str, tuple[str, str, dict[str, Any], tuple[int, ...], int]] = {
    "basic": ("BasicUNet, 96x64x64", "BasicUNet", {}, (1, 1, *VOLUME), 275),
    "strided": (
        "DynUNet (strided), 96x64x64",
        "DynUNet",
        {
            "spatial_dims": 3,
            "in_channels": 1,
            "out_channels": 2,
            "kernel_size": [3] * 4,
            "strides": [1, 2, 2, 2],
            "upsample_kernel_size": [2] * 3,
            "filters": [16, 32, 64, 128],
        },
        (1, 1, *VOLUME),
        150,
    ),
    "residual": ("SegResNet, 96x96x96", "SegResNet", {}, (1, 1, 96, 96, 96), 160),
    "batch-norm": (
        "BasicUNet with batch norm, batch 2 of 384x384",
        "BasicUNet",
        {"spatial_dims": 2, "norm": "batch"},
        (2, 1, 384, 384),
        220,
    ),
}
BLOCKS = ("TwoConv", "UnetBasicBlock", "ResBlock")


def build(family: str, sizes: tuple[int, ...] = (), kind: str = "plain") -> tuple[Any, Any]:
    import torch
    from monai.networks import nets

    _, name, arguments, shape, _ = FAMILIES[family]
    torch.manual_seed(0)
    model, x = getattr(nets, name)(**arguments), torch.randn(*shape[:2], *sizes or shape[2:])
    if kind == "checkpoint":
        checkpoint_blocks(model, BLOCKS)
    return model, x


def training_step(family: str, kind: str, compiles: bool = False) -> Step:
    import torch

    from benchmarks.compiling import compiled

    model, x = build(family, kind=kind)
    if kind == "channels_last":
        layout = torch.channels_last_3d if x.ndim == 5 else torch.channels_last
        model, x = (each.to(memory_format=layout) for each in (model, x))
    elif kind in ("lean", "slabs"):
        model = convert(model, max_bytes=FAMILIES[family][-1] * MIB if kind == "slabs" else None)
    call = compiled(model) if compiles else model
    return step_of(model, lambda: call(x).square().mean())


def inference_step(kind: str, budget: int = 0, sizes: tuple[int, ...] = ()) -> Step:
    import torch
    from monai.inferers import sliding_window_inference

    model, x = build("basic", sizes)
    model.eval()
    if kind == "channels_last":
        model.to(memory_format=torch.channels_last_3d)
    out = np.ones((1, 2, *x.shape[2:]), "float32") if kind == "into" else None

    @torch.no_grad()
    def step() -> Any:
        if kind == "monai":
            return sliding_window_inference(x, (48, 48, 48), 1, model)
        if not budget:
            return model(x)
        return tiled(model, x, max_bytes=budget * MIB, out=out, progress=False)

    return step


def training(family: str) -> Table:
    title, *_, budget = FAMILIES[family]
    kinds = {
        "plain": "plain",
        "plain, channels-last": "channels_last",
        "`checkpoint`": "checkpoint",
        "lean": "lean",
        "slabs": "slabs",
    }
    cases = {
        name: Case("benchmarks.slabs:training_step", {"family": family, "kind": kind})
        for name, kind in kinds.items()
    }
    if family == "basic":
        options = {"family": family, "kind": "checkpoint", "compiles": True}
        cases[COMPILED_PEER] = Case("benchmarks.slabs:training_step", options)
    return race(f"{title}, budget {budget} MiB", cases, rounds=3)


def inference() -> Table:
    rivals = {
        "plain": {"kind": "plain"},
        "plain, channels-last": {"kind": "channels_last"},
        "tiled, budget 176 MiB": {"kind": "tiled", "budget": 176},
        "tiled, budget 48 MiB": {"kind": "tiled", "budget": 48},
        "MONAI's sliding window of 48x48x48": {"kind": "monai"},
    }
    title = f"Inference with {FAMILIES['basic'][0]}"
    return race_with_errors(title, "benchmarks.slabs:inference_step", rivals)


def scaling() -> Table:
    cases = {
        "x".join(map(str, sizes)): Case(
            "benchmarks.slabs:inference_step", {"kind": "into", "budget": 48, "sizes": sizes}
        )
        for sizes in (VOLUME, TEN_VOLUMES)
    }
    rows = [[name, mebibytes(peak)] for name, peak in peaks_mib(cases).items()]
    title = "Ten times the voxels, with `max_bytes` of 48 MiB and `out=`"
    return Table(title, ["Volume", "Peak MiB"], rows)


TABLES = {
    **{family: functools.partial(training, family) for family in FAMILIES},
    "inference": inference,
    "scaling": scaling,
}
