"""Say whether kernels or the framework's ops are in use, and why.

Each kernel's first-use check is run for real, so on a GPU the first call compiles for a while.
"""

import argparse
import importlib
import importlib.metadata
import importlib.util
import pkgutil
import platform
import subprocess
import sys

import slimskip

_FRAMEWORKS = ("torch", "tensorflow")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--framework", choices=_FRAMEWORKS, help="default: each that is installed")


def run(arguments: argparse.Namespace) -> int:
    from slimskip.backends.kernels import selection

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
    from slimskip.backends.kernels import selection

    backend = importlib.import_module(f"slimskip.backends.{framework}")
    runner = importlib.import_module(f"{backend.__name__}.kernel_runner")
    families = [
        importlib.import_module(f"{backend.__name__}.{module.name}").FAMILY
        for module in pkgutil.iter_modules(backend.__path__)
        if module.name.endswith("_kernels")
    ]
    kernels = "Triton kernels" + (", interpreted" if selection.interpreting() else "")
    kernels += " (under XLA only)" if framework == "tensorflow" else ""
    print(f"{framework} {sys.modules[framework].__version__}")
    for device in runner.devices():
        print(f"  {device}")
        for family in families:
            paths: dict[str, list[str]] = {}
            for dtype in selection.FLOAT_DTYPES:
                obstacle = family.obstacle(device, dtype)
                path = f"{framework} ops: {obstacle.reason}" if obstacle else kernels
                paths.setdefault(path, []).append(dtype)
            for path, dtypes in paths.items():
                which = f" in {', '.join(dtypes)}" if len(paths) > 1 else ""
                print(f"    {family.name}{which}: {path}", flush=True)
