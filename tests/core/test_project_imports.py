"""Imports run one way, private names stay in `internals`, and nobody loads an unused framework."""

import ast
import graphlib
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FRAMEWORKS = {"torch", "tensorflow", "keras", "triton"}
BASE = ("backends.protocols", "backends.frameworks", "backends.sizes", "backends.allocator")
PLUMBING = ("backends.buffers", "backends.interrupts", "backends.structures", "backends.libraries")
HOST = ("backends.host_memory",)
NEUTRAL = ("backends.interface", "backends.layer_calls", "backends.algorithms", "backends.kernels")
SHARED = (*BASE, *HOST, *PLUMBING, *NEUTRAL)
BRIDGE = (*SHARED, "backends.private", "backends.keras", "backends.layers_seen")

# folder: (the parts of slimskip that it may import, the frameworks that it may import)
RULES = {
    "backends/protocols": (("backends.protocols",), set()),
    "backends/algorithms": ((*BASE, "backends.structures", "backends.algorithms"), set()),
    "backends/kernels": (SHARED, {"triton"}),
    "backends/keras": (BRIDGE, {"keras"}),
    "backends/torch": ((*BRIDGE, "backends.torch"), {"torch", "keras", "triton"}),
    "backends/tensorflow": ((*BRIDGE, "backends.tensorflow"), {"tensorflow", "keras", "triton"}),
    "layers/torch": ((*SHARED, "backends.torch", "layers"), {"torch"}),
    # A Keras layer reaches its framework through the `Backend` alone.
    "layers/keras": ((*SHARED, "backends.keras", "layers"), {"keras"}),
}
# These are ways into `convert` that users and their stored files know under `layers`.
FRONT_DOORS = re.compile(r"slimskip\.layers\.\w+\.(recompute|converted)\b")
PRIVATE_PACKAGE = re.compile(
    r"keras\.src|tensorflow\.(python|compiler|core|tsl)|(torch|keras|tensorflow)[\w.]*\._"
)
# Python's own, and the key under which torch's files hold a state dict's versions.
NOT_PRIVATE = {"_replace", "_fields", "_make", "_metadata", "_fields_"}


def name_of(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    name = ".".join(parts if parts[0] == "slimskip" else ("slimskip", *parts))
    return name.removesuffix(".__init__")


SOURCES = {
    name_of(path): ast.parse(path.read_text(encoding="utf-8"))
    for folder in ("backends", "layers", "slimskip")
    for path in (ROOT / folder).rglob("*.py")
    if not path.relative_to(ROOT).as_posix().startswith(("slimskip/layers/", "slimskip/backends/"))
}


def imports_of(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", RULES)
def test_imports_run_one_way(folder):
    parts, frameworks = RULES[folder]
    found = [
        (module, name)
        for module, tree in SOURCES.items()
        if module.startswith(name_of(ROOT / folder))
        for name in imports_of(tree)
    ]
    assert found
    for file, name in found:
        top, _, rest = name.partition(".")
        allowed = (*parts, "conversion") if FRONT_DOORS.match(file) else parts
        assert top != "slimskip" or rest.startswith(allowed), f"{file} imports {name}"
        assert top not in FRAMEWORKS - frameworks, f"{file} imports {name}"


def test_no_imports_run_in_a_circle_even_inside_functions():
    def modules(tree):
        named = (name if name in SOURCES else name.rpartition(".")[0] for name in imports_of(tree))
        return set(named).intersection(SOURCES)

    graph = {module: modules(tree) - {module} for module, tree in SOURCES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES) > 200


def test_what_the_examples_the_benchmarks_and_the_gpu_tests_import_exists():
    """Much of that code runs on a GPU or by hand only, so nothing else would notice a move."""
    paths = [p for f in ("examples", "benchmarks", "tests/gpu") for p in (ROOT / f).rglob("*.py")]
    names = {name for path in paths for name in imports_of(ast.parse(path.read_text("utf-8")))}
    for name in sorted(name for name in names - SOURCES.keys() if name.startswith("slimskip.")):
        module, _, member = name.rpartition(".")
        assert re.search(rf"\b{member}\b", ast.unparse(SOURCES[module])), name


def own_names():
    """What the source defines: functions, class attributes, and attributes of `self`."""
    for node in (node for tree in SOURCES.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            yield node.target.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] * (ast.unparse(node.value) == "self")


def declared_names():
    """What the `internals` modules declare, which is a framework's even if we use the name too."""
    trees = [tree for name, tree in SOURCES.items() if name.endswith("internals")]
    return {n.value for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Constant)}


def private_names(tree, own, declared):
    yield from filter(PRIVATE_PACKAGE.match, imports_of(tree))
    for node in ast.walk(tree):
        names = [node.attr] if isinstance(node, ast.Attribute) else []
        if isinstance(node, ast.Call):
            function = ast.unparse(node.func)
            texts = [each.value for each in node.args if isinstance(each, ast.Constant)]
            if function.endswith(("attr", "import_module", "Attribute", "Internal")):
                names = [text for text in texts if isinstance(text, str)]
        on_self = isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"
        for name in names:
            ours = name in own and (on_self or name not in declared)
            hidden = re.fullmatch(r"_[^_]\w*|__internal__", name) and not ours
            if hidden or PRIVATE_PACKAGE.match(name):
                yield name


def test_private_names_of_frameworks_stand_only_in_internals():
    known = NOT_PRIVATE.union(own_names()), declared_names()
    found = {module: set(private_names(tree, *known)) for module, tree in SOURCES.items()}
    assert {"_C", "_modules"} <= set(private_names(ast.parse("torch._C.f(m._modules)"), *known))
    # Triton's interpreter is patched for testing alone, behind the kernels' first-use check.
    allowed = ("internals", "kernels.runtime.interpreter")
    assert {name: hits for name, hits in found.items() if hits and not name.endswith(allowed)} == {}


def test_internals_import_no_private_package_so_a_rename_cannot_stop_an_import():
    imported = (name for tree in SOURCES.values() for name in imports_of(tree))
    assert list(filter(PRIVATE_PACKAGE.match, imported)) == []


def test_the_keras_layers_ask_for_the_name_of_the_backend_once():
    folders = "slimskip.layers", "slimskip.conversion.keras"
    layers = [tree for name, tree in SOURCES.items() if name.startswith(folders)]
    assert sum(ast.unparse(tree).count("backend.backend()") for tree in layers) == 1
    texts = [node for tree in layers for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    assert not [text for text in texts if text.value in ("torch", "tensorflow")]


def test_no_folder_of_the_layers_or_the_backends_is_crowded():
    paths = [path for folder in ("backends", "layers") for path in (ROOT / folder).rglob("*.py")]
    assert max(Counter(path.parent for path in paths).values()) <= 15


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
