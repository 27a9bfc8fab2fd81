"""What the figures were measured on."""

import importlib.metadata
import platform
import subprocess
import sys

import torch

from benchmarks.gpu.figures import DRY_RUN, report

PACKAGES = ("torch", "torchvision", "transformers", "triton")


def describe() -> None:
    if not (DRY_RUN or torch.cuda.is_available()):
        sys.exit("There is no CUDA GPU here, so nothing was run. --dry-run rehearses on a CPU.")
    report(
        gpus=[torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        python=platform.python_version(),
        cuda=torch.version.cuda,
        **{name: importlib.metadata.version(name) for name in PACKAGES},
    )


def kernel_paths() -> None:
    command = [sys.executable, "-m", "slimskip", "info", "--framework", "torch"]
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True)
    for line in filter(None, done.stdout.splitlines()):
        report(info=line.strip())
