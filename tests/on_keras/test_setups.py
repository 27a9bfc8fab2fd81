"""Every layer under the set-ups of real Keras scripts, against its own plain mode."""

import copy
import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest

from tests.support.on_keras.dense_tools import step, tensorflow_only, to_numpy
from tests.support.on_keras.every_layer import BUILDERS, IMAGES, build, distance, fit

every_layer = pytest.mark.parametrize("name", BUILDERS)


@every_layer
def test_mixed_precision_with_loss_scaling_and_gradient_accumulation(name):
    def train(mode, policy):
        keras.config.set_dtype_policy(policy)
        try:
            model = build(name, mode)
        finally:
            keras.config.set_dtype_policy("float32")
        inner = keras.optimizers.SGD(0.01, gradient_accumulation_steps=2)
        return fit(model, keras.optimizers.LossScaleOptimizer(inner, 64.0), run_eagerly=True)

    exact = train("plain", "float32")
    assert distance(train("lean", "float32"), exact) < 1e-4
    rounding = distance(train("plain", "mixed_float16"), exact)
    assert distance(train("lean", "mixed_float16"), exact) < 2 * rounding + 2e-2


@every_layer
def test_deepcopy_and_pickle(name):
    model = build(name)
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(to_numpy(duplicate(IMAGES)), to_numpy(model(IMAGES)))


@every_layer
def test_two_threads_share_one_model(name):
    def work(model, scale):
        return np.concatenate([x.ravel() for x in step(model, IMAGES * scale, training=False)])

    model, plain = build(name), build(name, "plain")
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(work, [model] * 4, range(1, 5)))
    assert distance(np.array(found), np.array([work(plain, scale) for scale in range(1, 5)])) < 1e-5


@tensorflow_only
@every_layer
def test_export_gets_plain_ops(name, tmp_path):
    import tensorflow as tf

    model = build(name)
    model.export(str(tmp_path), verbose=False)
    assert b"CustomGradient" not in (tmp_path / "saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(str(tmp_path))
    assert distance(loaded.serve(IMAGES).numpy(), to_numpy(model(IMAGES))) < 1e-5


@tensorflow_only
def test_mirrored_strategy_on_two_devices():
    """In a fresh process, since devices are fixed once TensorFlow has started."""
    command = [sys.executable, "-m", "tests.on_keras.mirrored"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    distances = json.loads(done.stdout.splitlines()[-1])
    assert len(distances) == len(BUILDERS) + 4
    assert max(distances.values()) < 1e-4, distances
