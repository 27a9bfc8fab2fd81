"""Imports run one way, and nobody loads a framework that they do not use."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FRAMEWORKS = {"torch", "tensorflow", "keras", "triton"}
BASE = ("backends.protocol", "backends.frameworks")
SHARED = (*BASE, "backends.algorithms", "backends.kernels")

# folder: (the parts of slimskip that it may import, the frameworks that it may import)
RULES = {
    "backends/algorithms": ((*BASE, "backends.algorithms"), set()),
    "backends/kernels": (SHARED, {"triton"}),
    "backends/torch": (
        (*SHARED, "backends.torch", "backends.keras_"),
        {"torch", "keras", "triton"},
    ),
    "backends/tensorflow": (
        (*SHARED, "backends.tensorflow", "backends.keras_"),
        {"tensorflow", "keras", "triton"},
    ),
    "layers/torch": (("backends", "layers"), {"torch"}),
    # Only the backend in use may be imported; the Keras suite checks that at run time.
    "layers/keras": (("backends", "layers"), {"keras", "tensorflow", "torch"}),
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", RULES)
def test_imports_run_one_way(folder):
    parts, frameworks = RULES[folder]
    found = [
        (path.name, name) for path in (ROOT / folder).rglob("*.py") for name in imports_of(path)
    ]
    assert found
    for file, name in found:
        top, _, rest = name.partition(".")
        assert top != "slimskip" or rest.startswith(parts), f"{file} imports {name}"
        assert top not in FRAMEWORKS - frameworks, f"{file} imports {name}"


def python(script):
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_the_front_door_loads_no_framework():
    script = "import sys, slimskip.cli; slimskip.cli.build_parser(); print(set(sys.modules) & %r)"
    assert python(script % FRAMEWORKS) == "set()\n"


def test_a_torch_user_loads_neither_keras_nor_tensorflow():
    script = """
import sys, torch
from slimskip.layers.torch import DenseBlock
DenseBlock(2, 1, 2)(torch.randn(2, 2, 4, 4)).sum().backward()
print(set(sys.modules) & {"keras", "tensorflow"})
"""
    assert python(script) == "set()\n"


@pytest.mark.parametrize(
    ("front_end", "missing", "extra"),
    [
        ("torch", "torch", "torch"),
        ("keras", "keras", "keras"),
        ("keras", "tensorflow", "tensorflow"),
    ],
)
def test_a_missing_framework_names_its_extra(front_end, missing, extra):
    script = f"""
import os, sys
os.environ["KERAS_BACKEND"] = "tensorflow"
sys.modules[{missing!r}] = None
import slimskip.layers.{front_end}
"""
    assert f"slimskip[{extra}]" in python(script).splitlines()[-1]
