"""A Keras U-Net under a budget that recomputing cannot meet."""

import re

import keras
import numpy as np
import pytest
from keras import layers

import slimskip
from slimskip.layers.keras import DenseBlock, SkipConcat, SkipSum
from tests.support.comparing import assert_same
from tests.support.on_keras import precision

ON_TORCH = keras.backend.backend() == "torch"
X, Y = np.random.default_rng(0).normal(size=(2, 2, 160, 164, 1))


def u_net(norm, **last):
    keras.utils.set_random_seed(0)

    def block(x):
        for _ in range(2):
            x = layers.ReLU()(norm()(layers.Conv2D(16, 3, padding="same")(x)))
        return x

    image = keras.Input(X.shape[1:])
    skip = block(image)
    low = layers.Dropout(0.2, seed=1)(block(layers.MaxPooling2D()(skip)))
    y = block(layers.Concatenate()([skip, layers.Conv2DTranspose(16, 2, 2)(low)]))
    return keras.Model(image, layers.Conv2D(1, 1, **last)(y))


def trained(model):
    model.compile(keras.optimizers.SGD(0.01), "mse", jit_compile=False)
    return [model.train_on_batch(X, Y) for _ in range(2)], model.get_weights()


@pytest.mark.skipif(not ON_TORCH, reason="needs torch")
@pytest.mark.parametrize("norm", [layers.BatchNormalization, lambda: layers.GroupNormalization(4)])
def test_it_trains_in_slabs_as_the_original_does(norm):
    with precision.float64_by_default():
        with pytest.raises(slimskip.BudgetError) as error:
            trained(slimskip.convert(u_net(norm), max_bytes=1))
        least = int(re.search(r"at least max_bytes=(\d+)", str(error.value))[1])
        lean = slimskip.convert(u_net(norm), max_bytes=2 * least)
        assert_same(trained(lean), trained(u_net(norm)), 1e-7)
        assert slimskip.conversion.report(lean).plan.slabs
        assert slimskip.profile(lambda: lean.train_on_batch(X, Y)).peak_bytes <= 2 * least


def branch():
    steps = layers.BatchNormalization(), layers.Conv2D(4, 3, padding="same")
    return keras.Sequential([*steps, layers.Dropout(0.2, seed=2)])


LEAN_LAYERS = {
    "SkipSum": lambda mode: SkipSum([None, branch()], mode=mode),
    "SkipConcat": lambda mode: SkipConcat([branch()], mode=mode),
    "DenseBlock": lambda mode: DenseBlock(2, 2, bottleneck=1, mode=mode),
}


@pytest.mark.skipif(not ON_TORCH, reason="needs torch")
@pytest.mark.parametrize("name", LEAN_LAYERS)
def test_lean_layers_run_in_slabs(name):
    def build(mode):
        keras.utils.set_random_seed(0)
        image = keras.Input(X.shape[1:])
        x = layers.UpSampling2D(4)(LEAN_LAYERS[name](mode)(layers.Conv2D(4, 4, 4)(image)))
        for _ in range(3):
            x = layers.Conv2D(16, 3, padding="same", activation="tanh")(x)
        return keras.Model(image, layers.Conv2D(1, 1)(x))

    with precision.float64_by_default():
        lean = slimskip.convert(build("lean"), max_bytes="20MiB")
        assert_same(trained(lean), trained(build("plain")), 1e-7)
        assert slimskip.conversion.report(lean).plan.slabs


@pytest.mark.skipif(not ON_TORCH, reason="needs torch")
def test_an_added_loss_would_be_lost_and_so_is_refused():
    model = u_net(layers.BatchNormalization, activity_regularizer="l2")
    with pytest.raises(slimskip.BudgetError, match="cannot run in slabs, because it keeps"):
        trained(slimskip.convert(model, max_bytes="10MiB"))


@pytest.mark.skipif(ON_TORCH, reason="needs TensorFlow")
def test_on_tensorflow_the_error_says_that_slabs_are_for_inference():
    with pytest.raises(slimskip.BudgetError, match="slabs are for inference only"):
        trained(slimskip.convert(u_net(layers.BatchNormalization), max_bytes=1))
