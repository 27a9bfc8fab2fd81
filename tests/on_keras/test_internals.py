"""Each private name of Keras and TensorFlow exists, and its loss would be survived or named."""

import importlib
import subprocess
import sys
from pathlib import Path

import keras
import pytest

from slimskip.backends.keras import internals
from tests.support import internals as checks
from tests.support.on_keras.dense_tools import ON_TENSORFLOW

MODULES = {"keras": internals}
if ON_TENSORFLOW:
    MODULES["tensorflow"] = importlib.import_module("slimskip.backends.tensorflow.internals")

LOAD_WITHOUT_KERAS_SRC = """
import pkgutil, sys
from pathlib import Path
import keras

resolve = pkgutil.resolve_name
pkgutil.resolve_name = lambda path: resolve(path.replace("keras.src", "keras.renamed"))
import slimskip.layers.keras
from slimskip.backends.keras import internals
import tests.on_keras.test_stored_files  # registers the decoder's step

assert internals.get_state.found is None
for path in sorted(Path("tests/on_keras").glob("*_version_1/*.keras")):
    print(len(keras.saving.load_model(path).get_weights()) > 0)
"""


def owner_of(module, name):
    if module == "tensorflow":
        graph = importlib.import_module("tensorflow").Graph()
        op = graph.create_op("NoOp", [])
        owners = {"get_function": graph, "add_function": graph, "tensor_number": keras.ops.ones(1)}
        owners["array_method"] = owners["tensor_number"]
        return owners.get(name, op)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(loss="mse")
    if name == "flat_losses":
        return internals.compiled_loss(model)
    if name == "metric_function":
        return keras.metrics.Accuracy()
    if name.startswith("raw_"):
        return model.weights[0]
    graph = keras.Model(model.inputs, model.outputs)
    return graph if name in ("nodes_by_depth", "standardise_inputs") else model


def each(names):
    return [(module, name) for module in MODULES for name in names(MODULES[module])]


@pytest.mark.parametrize(("module", "name"), each(checks.functions))
def test_a_private_function(module, name, monkeypatch):
    checks.assert_found_and_safe_to_lose(getattr(MODULES[module], name), monkeypatch)


@pytest.mark.parametrize(("module", "name"), each(checks.attributes))
def test_a_private_attribute(module, name):
    checks.assert_readable_or_named(getattr(MODULES[module], name), owner_of(module, name))


def test_the_fallback_for_masks_agrees_with_keras():
    x, mask = keras.ops.ones((2, 3)), keras.ops.ones((2,), "bool")
    assert internals.mask_of.fallback(x) is None
    internals.set_mask.fallback(x, mask)
    assert internals.mask_of(x) is mask
    internals.set_mask(x, None)
    assert internals.mask_of.fallback(x) is None


@pytest.mark.slow
def test_saved_models_load_after_keras_renames_its_private_package():
    command = [sys.executable, "-c", LOAD_WITHOUT_KERAS_SRC]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout.split() == ["True"] * 9, done.stderr


@pytest.mark.skipif(not ON_TENSORFLOW, reason="it counts TensorFlow's tapes")
def test_the_tapes_that_watch_a_tensor_are_counted():
    """The count rests on each tape taking one reference, which TensorFlow does not promise."""
    tf, count = importlib.import_module("tensorflow"), MODULES["tensorflow"].count_tapes
    x, y = tf.ones(2), tf.ones(2)
    with tf.GradientTape() as outer, tf.GradientTape(persistent=True) as inner:
        assert count([x, y]) == 0
        outer.watch([x, y])
        inner.watch(y)
        assert [count([x]), count([y]), count([x, y]), count([x])] == [1, 2, 2, 1]
        with inner.stop_recording():
            assert count([y]) == 1
