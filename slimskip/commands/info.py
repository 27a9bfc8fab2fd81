"""Say whether kernels or the framework's ops are in use, and why.

Each kernel's first-use check is run for real, so on a GPU the first call compiles for a while.
"""

import argparse
import contextlib
import importlib
import importlib.metadata
import importlib.util
import platform
import subprocess
import sys
from typing import Any

import slimskip
from slimskip.backends.kernels.runtime import selection

_FRAMEWORKS = ("torch", "tensorflow")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--framework", choices=_FRAMEWORKS, help="default: each that is installed")


def run(arguments: argparse.Namespace) -> int:
    setting = selection.setting()
    if arguments.framework:
        _describe(arguments.framework)
        return 0
    print(f"slimskip {slimskip.__version__}, Python {platform.python_version()}")
    print(f"Triton: {_version('triton')}")
    print(f"C compiler, which Triton needs at its first launch: {selection.compiler() or 'none'}")
    print(f"SLIMSKIP_KERNELS: {setting}")
    status = 0
    for framework in _FRAMEWORKS:
        print(flush=True)
        if importlib.util.find_spec(framework) is None:
            print(f"{framework}: not installed")
            continue
        # A process each, since what one framework has loaded changes what the other can do.
        command = [sys.executable, "-m", "slimskip", "info", "--framework", framework]
        status = subprocess.run(command, check=False).returncode or status
    return status


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _describe(framework: str) -> None:
    def module(name: str) -> Any:
        return importlib.import_module(f"slimskip.backends.{framework}.{name}")

    runner = module("kernel_runner")
    dense = _torch_dense if framework == "torch" else module("dense.choice").FAMILY.obstacle
    checks = {
        "dense block and transition": dense,
        "gated sum": module("skips.gate_kernels").FAMILY.obstacle,
        "decoder loss": module("loss.softmax").softmax_loss.family.obstacle,
    }
    kernels = "Triton kernels" + (", interpreted" if selection.interpreting() else "")
    kernels += " (under XLA only)" if framework == "tensorflow" else ""
    print(f"{framework} {sys.modules[framework].__version__}")
    for device in runner.devices():
        print(f"  {device}")
        for name, check in checks.items():
            paths: dict[str, list[str]] = {}
            for dtype in selection.FLOAT_DTYPES:
                obstacle = check(device, dtype)
                path = f"{framework} ops: {obstacle.reason}" if obstacle else kernels
                paths.setdefault(path, []).append(dtype)
            for path, dtypes in paths.items():
                which = f" in {', '.join(dtypes)}" if len(paths) > 1 else ""
                print(f"    {name}{which}: {path}", flush=True)


def _torch_dense(device: Any, dtype: str) -> Any:
    """Train two layers of DenseNet-121 as a user would: the default layout, TF32 and autocast."""
    import torch

    from slimskip.backends.torch.kernel_runner import find_obstacle
    from slimskip.layers.torch import DenseBlock, Transition

    if obstacle := find_obstacle(device, dtype):
        return obstacle
    model = torch.nn.Sequential(DenseBlock(64, 2, 32), Transition(128, 64)).to(device)
    x = torch.ones(2, 64, 4, 4, dtype=getattr(torch, dtype), device=device)
    with selection.collecting() as obstacles:
        with torch.autocast(device.type, x.dtype) if x.itemsize == 2 else contextlib.nullcontext():
            output = model(x)
        output.sum().backward()
    return next(iter(obstacles), None)
