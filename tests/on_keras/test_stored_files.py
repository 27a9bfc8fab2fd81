"""The `.keras` files that earlier releases wrote still open whole, on either backend."""

import json
import pickle
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest

import slimskip
import slimskip.layers.keras
from tests.support.on_keras.dense_tools import assert_all_close, to_numpy

FOLDER = Path(__file__).parent / "layers_version_1"
NAMES = ["SkipConcat", "SkipSum", "SkipGraph", "Decoder", "ConvertedModel"]
# Files that were added later, and the class that each must name.
LATER = {"ChunkedModel": "LinearCrossEntropy", "Recompute": "Recompute", "Budget": "ConvertedModel"}


@keras.saving.register_keras_serializable(package="version_1")
class Step(keras.Layer):
    """`Decoder.keras` names this class and holds its weights, so it must stay as it is."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.embed, self.mix = keras.layers.ReversibleEmbedding(5, 3), keras.layers.Dense(3, "tanh")

    def build(self, shape):
        self.embed.build(shape)
        self.mix.build((None, 3))

    def call(self, token, state, context):
        state = self.mix(self.embed(token) + state + context)
        return state, state


def arrays(name, kind):
    with np.load(FOLDER / f"{name}.npz") as sample:
        return [sample[key] for key in sample.files if key.startswith(kind)]


def options_of(config):
    """The plain values in the config of each of this library's objects, however deep it lies."""
    if isinstance(config, list):
        return [options for item in config for options in options_of(item)]
    if not isinstance(config, dict):
        return []
    inner = options_of([config[key] for key in sorted(config)])
    if not str(config.get("registered_name")).startswith("slimskip>"):
        return inner
    own = {
        key: value for key, value in config["config"].items() if not isinstance(value, dict | list)
    }
    return [own | {"class": config["registered_name"]}, *inner]


@pytest.mark.parametrize("name", [*NAMES, *LATER])
def test_a_stored_file_still_loads(name):
    model = keras.saving.load_model(FOLDER / f"{name}.keras")
    assert_all_close(model.get_weights(), arrays(name, "weight"), 0)
    inputs = keras.tree.pack_sequence_as(model.input, arrays(name, "input"))
    outputs = keras.tree.flatten([model(inputs, training=training) for training in (False, True)])
    assert_all_close([to_numpy(each) for each in outputs], arrays(name, "output"), 1e-5)

    with zipfile.ZipFile(FOLDER / f"{name}.keras") as archive:
        stored = options_of(json.loads(archive.read("config.json")))
    assert f"slimskip>{LATER.get(name, name)}" in [options["class"] for options in stored]
    loaded = options_of(keras.saving.serialize_keras_object(model))
    for old, new in zip(stored, loaded, strict=True):
        assert old.items() <= new.items()


def test_a_converted_model_is_still_lean():
    model = keras.saving.load_model(FOLDER / "ConvertedModel.keras")
    paths = [finding.path for finding in slimskip.conversion.report(model).findings]
    assert paths == ["fused", "fused"]


def test_a_pickled_converted_model_keeps_its_fused_parts_and_its_numbers():
    stored = pickle.loads((FOLDER.parent / "converted_version_1" / "model.pickle").read_bytes())
    findings = slimskip.conversion.report(stored["model"]).findings
    fused = [finding for finding in stored["findings"] if finding[1] == "fused"]
    assert fused and [finding[1:3] for finding in findings if finding.path == "fused"] == fused
    output = stored["model"](np.array(stored["x"], "float32"))
    np.testing.assert_allclose(to_numpy(output), stored["output"], atol=1e-5)
