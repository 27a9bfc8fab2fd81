"""The Keras cases of the conversion benchmark."""

import keras
import numpy as np

from benchmarks.harness import Step
from slimskip.conversion import convert


def fit_step(kind: str, engine: str, batch: int = 8, size: int = 224) -> Step:
    """`fit` of `keras.applications.DenseNet121` on one batch."""
    keras.utils.set_random_seed(0)
    model = keras.applications.DenseNet121(weights=None, input_shape=(size, size, 3))
    if kind != "plain":
        model = convert(model, mode=kind)
    loss = keras.losses.SparseCategoricalCrossentropy()
    model.compile("sgd", loss, run_eagerly=engine == "eager", jit_compile=engine == "xla")
    random = np.random.default_rng(0)
    images = random.standard_normal((batch, size, size, 3), "float32")
    labels = random.integers(1000, size=batch)
    return lambda: model.fit(images, labels, batch_size=batch, verbose=0)
