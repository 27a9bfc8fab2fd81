"""The dense layers inside Keras models: building, fitting, saving and refusing bad input."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest

from slimskip import SlimskipWarning
from slimskip.backends.interface import Backend
from slimskip.layers.keras import DenseBlock, Transition, dispatch
from tests.support.on_keras import dense_tools as tools
from tests.support.on_keras.dense_tools import ENGINES, assert_all_close, tensorflow_only, to_numpy

RANDOM = np.random.default_rng(0)
IMAGES, TARGETS = RANDOM.standard_normal((10, 6, 5, 3), "float32"), RANDOM.standard_normal((10, 2))


def trunk(mode):
    penalty = keras.regularizers.L2(0.01)
    block = DenseBlock(2, 2, mode=mode, dropout=0.25, seed=1, kernel_regularizer=penalty)
    return [block, Transition(2, mode=mode), keras.layers.GlobalAveragePooling2D()]


def functional(mode):
    x = images = keras.Input((None, None, 3))
    for layer in trunk(mode):
        x = layer(x)
    return keras.Model(images, x)


def sequential(mode):
    return keras.Sequential(trunk(mode))


class Subclassed(keras.Model):
    def __init__(self, mode):
        super().__init__()
        self.block, self.transition, self.pool = trunk(mode)

    def call(self, x):
        return self.pool(self.transition(self.block(x)))


def fit(make, mode, engine):
    keras.utils.set_random_seed(0)
    model = make(mode)
    model.compile("sgd", "mse", run_eagerly=engine == "eager", jit_compile=engine == "xla")
    history = model.fit(IMAGES, TARGETS, batch_size=4, epochs=2, shuffle=False, verbose=0)
    return [np.array(history.history["loss"]), to_numpy(model(IMAGES)), *model.get_weights()]


@pytest.mark.parametrize(
    ("make", "engine"),
    [(functional, ENGINES[-1]), (sequential, ENGINES[len(ENGINES) // 2]), (Subclassed, "eager")],
)
def test_fit_gives_the_losses_and_weights_of_plain_mode(make, engine):
    assert_all_close(fit(make, "lean", engine), fit(make, "plain", engine), 1e-4)


def test_a_saved_file_loads_on_the_other_backend(tmp_path):
    model = tools.randomise(functional("fast"))
    model.save(tmp_path / "model.keras")
    np.save(tmp_path / "images.npy", IMAGES)
    other = "torch" if tools.ON_TENSORFLOW else "tensorflow"
    script = f"""
import sys, keras, numpy as np, slimskip.layers.keras
model = keras.saving.load_model("model.keras")
assert model.layers[1].mode == "fast"
np.save("output.npy", keras.ops.convert_to_numpy(model(np.load("images.npy"))))
assert {other!r} == "torch" or "torch" not in sys.modules
"""
    variables = {"KERAS_BACKEND": other, "PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | variables, check=True
    )
    assert_all_close([np.load(tmp_path / "output.npy")], [to_numpy(model(IMAGES))], 1e-5)


def test_a_file_of_the_first_release_still_loads():
    folder = Path(__file__).parent / "dense_version_1"
    model = keras.saving.load_model(folder / "model.keras")
    with np.load(folder / "sample.npz") as sample:
        assert_all_close([to_numpy(model(sample["input"]))], [sample["output"]], 1e-5)


def test_every_option_survives_the_config():
    options = {"bottleneck": None, "dropout": 0.5, "mode": "fast", "kernel_size": (3, 1), "seed": 4}
    options |= {"dilation_rate": 2, "keep_input": False, "use_bias": True, "norm": None}
    options |= {"epsilon": 0.1, "momentum": 0.5, "activation": "leaky_relu", "negative_slope": 0.1}
    options |= {"data_format": "channels_first", "num_layers": 2, "growth_rate": 3}
    stored = keras.saving.serialize_keras_object(DenseBlock(**options))
    config = keras.saving.deserialize_keras_object(stored).get_config()
    assert {name: config[name] for name in options} == options


def test_kernels_of_one_shape_start_different():
    block = DenseBlock(2, 2)
    block.build(IMAGES.shape)
    first, second = (to_numpy(layer.stages[1].conv.kernel) for layer in block.dense_layers)
    assert not np.allclose(first, second)


@pytest.mark.parametrize("when", ["before build", "after build"])
def test_a_frozen_block_keeps_its_statistics_and_passes_gradients(when):
    block = DenseBlock(2, 2, trainable=when == "after build")
    block.build(IMAGES.shape)
    block.trainable = False
    before, plain = block.get_weights(), tools.twin(block, IMAGES.shape, mode="plain")
    assert_all_close(tools.step(block, IMAGES), tools.step(plain, IMAGES, training=False), 1e-5)
    assert_all_close(block.get_weights(), before, 0)
    assert not block.trainable_weights


def test_another_backend_runs_plain_and_warns_once(monkeypatch):
    block = DenseBlock(2, 2)
    expected = to_numpy(block(IMAGES))
    for name, value in vars(Backend("jax")).items():
        monkeypatch.setattr(dispatch.backend, name, value)
    monkeypatch.setattr("slimskip.layers.keras.fused.fused_block", None)
    monkeypatch.setattr(dispatch, "missed", [])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outputs = [to_numpy(block(IMAGES)) for _ in range(2)]
    assert (
        sum(each.category is SlimskipWarning and "jax" in str(each.message) for each in caught) == 1
    )
    assert_all_close(outputs, [expected] * 2, 1e-5)


@pytest.mark.parametrize("make", [lambda: DenseBlock(2, 2), lambda: Transition(2)])
def test_bad_input(make):
    with pytest.raises(ValueError, match=r"one to three spatial axes.*shape=\(None, 3\)"):
        make()(keras.Input((3,)))
    with pytest.raises(ValueError, match="known number of channels"):
        make()(keras.Input((4, 4, None)))
    with pytest.raises(TypeError, match="expects one tensor"):
        make()([IMAGES, IMAGES])
    layer = make()
    layer(IMAGES)
    for wrong in (IMAGES[..., :2], IMAGES[0], keras.Input((4, 4, 2))):
        with pytest.raises(ValueError, match=r"\[batch, height, width, 3\]"):
            layer(wrong)
    with pytest.raises(TypeError, match=r"floating-point.*dtype=int32"):
        layer(IMAGES.astype("int32"))


def test_bad_options():
    with pytest.raises(ValueError, match="num_layers=0"):
        DenseBlock(0, 2)
    with pytest.raises(ValueError, match="mode='slim'"):
        Transition(2, mode="slim")
    with pytest.raises(ValueError, match="data_format='NHWC'"):
        Transition(2, data_format="NHWC")
    with pytest.raises(ValueError, match="each of the 2 spatial axes"):
        DenseBlock(1, 2, kernel_size=(3,))(IMAGES)
    with pytest.raises(ValueError, match="at least 2 long"):
        Transition(2)(keras.Input((1, 4, 3)))


@tensorflow_only
@pytest.mark.parametrize("graph", [False, True])
def test_a_second_derivative_is_refused(graph):
    import tensorflow as tf

    def penalty_gradient(layer):
        x = tf.constant(IMAGES)
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                loss = tf.reduce_sum(layer(x, training=True) ** 2)
            penalty = tf.reduce_sum(inner.gradient(loss, x) ** 2)
        return outer.gradient(penalty, layer.trainable_weights[0])

    def run(layer):
        layer.build(IMAGES.shape)
        return (tf.function(penalty_gradient, autograph=False) if graph else penalty_gradient)(
            layer
        )

    with pytest.raises(RuntimeError, match='mode="plain"'):
        run(DenseBlock(1, 2))
    assert np.any(run(DenseBlock(1, 2, mode="plain")))


@tensorflow_only
@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_tape_outside_the_traced_function(jit_compile):
    import tensorflow as tf

    block = DenseBlock(2, 2, dtype="float64")
    block.build(IMAGES.shape)
    x = tf.constant(IMAGES, tf.float64)
    traced = tf.function(lambda x: block(x, training=True), jit_compile=jit_compile)
    with tf.GradientTape() as tape:
        tape.watch(x)
        output = traced(x)
    found = tape.gradient(output, [x, *block.trainable_weights], tools.weights_for(output.shape))
    assert_all_close(
        found, tools.step(tools.twin(block, x.shape, mode="plain"), x.numpy())[1:], 1e-9
    )


@tensorflow_only
@pytest.mark.parametrize(
    ("name", "engine"), [("pause_tape", "eager"), ("barrier", "xla"), ("in_xla", "xla")]
)
def test_without_a_private_call_results_hold_and_a_warning_says_so(name, engine, monkeypatch):
    block = DenseBlock(2, 2, bottleneck=None)
    block.build(IMAGES.shape)
    expected = tools.step(block, IMAGES)
    monkeypatch.setattr(f"slimskip.backends.tensorflow.internals.{name}.found", None)
    with pytest.warns(SlimskipWarning, match="Results are unchanged"):
        assert_all_close(tools.step(block, IMAGES, engine), expected, 1e-4)


@tensorflow_only
def test_a_gpu_gets_at_most_twice_the_products_of_plain_code():
    from benchmarks.dense_products import product_counts

    counts = product_counts()
    assert counts["plain"] == 24 * 2 * 3
    assert counts["lean"] <= 2 * counts["plain"]


@pytest.mark.filterwarnings("ignore:.*mask attached")
@pytest.mark.parametrize("build", [lambda: DenseBlock(1, 2), lambda: Transition(2)])
def test_a_mask_that_the_norms_would_ignore_is_refused(build):
    x = np.random.default_rng(0).standard_normal((2, 6, 3)).astype("float32")
    x[:, 4:] = 0
    layer, masked = build(), keras.layers.Masking()(x)
    with pytest.raises(ValueError, match=f"norms of `{layer.name}`"):
        layer(masked, training=True)
    np.testing.assert_array_equal(*(keras.ops.convert_to_numpy(layer(y)) for y in (masked, x)))
