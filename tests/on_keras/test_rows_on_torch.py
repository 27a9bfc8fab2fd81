"""On the torch backend, a converted model's logits are deferred into any loss and metric."""

import keras
import numpy as np
import pytest

import slimskip
from tests.support.comparing import assert_same

if keras.backend.backend() != "torch":
    pytest.skip("TensorFlow chunks the compiled loss instead", allow_module_level=True)

from tests.support.on_torch.rows_tools import CLASSES, always_cut, tensors_made


def dense(tokens, activation=None):
    features = keras.layers.Embedding(CLASSES, 4, mask_zero=True)(tokens)
    return keras.layers.Dense(CLASSES, activation)(keras.layers.Dense(4, "tanh")(features))


def tied(tokens):
    embedding = keras.layers.ReversibleEmbedding(CLASSES, 4, logit_soft_cap=3.0)
    return embedding(keras.layers.Dense(4, "tanh")(embedding(tokens)), reverse=True)


CASES = {
    "logits": (dense, {"from_logits": True}),
    "ignored class": (dense, {"from_logits": True, "ignore_class": 3}),
    "softmax": (lambda tokens: dense(tokens, "softmax"), {}),
    "tied and capped": (tied, {"from_logits": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_fit_never_makes_the_logits(case):
    (make, options), found = CASES[case], []
    x, y, weights = np.random.default_rng(0).integers(CLASSES, size=(3, 12, 7))
    for wrap in (lambda model: model, slimskip.convert):
        keras.utils.set_random_seed(0)
        model = wrap(keras.Model(tokens := keras.Input((7,), dtype="int32"), make(tokens)))
        loss = keras.losses.SparseCategoricalCrossentropy(**options)
        model.compile("sgd", loss, metrics=["sparse_categorical_accuracy"])
        with always_cut(), tensors_made() as widths:
            history = model.fit(x, y, 4, sample_weight=weights / 9, shuffle=False, verbose=0)
        found.append([history.history, model.get_weights()])
    assert_same(*found, 1e-5)
    assert widths == [] and slimskip.conversion.report(model).plan.rows
