"""A wheel and a git URL each install outside the checkout, whole, and train."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = {"slimskip": "slimskip", "layers": "slimskip/layers", "backends": "slimskip/backends"}
TRAIN = """
import sys, torch, slimskip.layers.torch as layers
assert layers.__file__.startswith(sys.argv[1]), layers.__file__
torch.manual_seed(0)
model = torch.nn.Sequential(layers.DenseBlock(2, 2, 4), layers.Transition(10, 1))
optimiser, x, losses = torch.optim.SGD(model.parameters(), 0.1), torch.randn(4, 2, 4, 4), []
for _ in range(20):
    optimiser.zero_grad()
    losses.append((model(x) - 1).square().mean())
    losses[-1].backward()
    optimiser.step()
assert losses[-1] < losses[0] / 4, losses
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def files_in(folder):
    return {
        Path(parent, name).relative_to(folder)
        for parent, _, names in os.walk(folder)
        for name in names
        if not name.endswith(".pyc") and not Path(parent, name).is_symlink()
    }


@pytest.mark.parametrize("route", ["wheel", "git"])
@pytest.mark.slow
def test_installs_and_trains(route, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in FOLDERS:
        skipped = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=skipped)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    if route == "wheel":
        for link in ("layers", "backends"):  # as in a zip download
            (source / "slimskip" / link).unlink()
        run(sys.executable, "-m", "build", "--no-isolation", source)  # by way of an sdist
        (requirement,) = (source / "dist").glob("*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
            run(*git, *step)
        requirement = f"git+{source.as_uri()}"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-compile"]
    run(*pip, "--no-build-isolation", "--target", site, requirement)

    for folder, installed in FOLDERS.items():
        assert files_in(source / folder) <= files_in(site / installed)
    run(sys.executable, "-c", TRAIN, site, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
