import sys
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from slimskip.backends.kernels.dense import moments, pointwise
from slimskip.backends.kernels.runtime import execution, selection
from slimskip.backends.tensorflow.dense.choice import FAMILY
from slimskip.layers.keras import DenseBlock, Transition
from tests.support.kernel_tools import watched


@pytest.fixture(autouse=True)
def kernels_on(monkeypatch, request):
    monkeypatch.setenv("SLIMSKIP_KERNELS", "on")
    monkeypatch.setattr(selection, "_verdicts", {})
    if "first_use" not in request.node.name:  # it is slow in the interpreter
        monkeypatch.setattr(selection, "compare", lambda *_: None)
    yield
    assert "torch" not in sys.modules


def pair(build, shape):
    """Lean and plain models with the same weights."""
    keras.utils.set_random_seed(0)
    models = [keras.Sequential([keras.Input(shape), *build(mode)]) for mode in ("lean", "plain")]
    rng = np.random.default_rng(0)
    weights = [each + rng.uniform(0, 0.3, each.shape) for each in models[0].get_weights()]
    for model in models:
        model.set_weights(weights)
        model.compile(keras.optimizers.SGD(0.05), "mse", jit_compile=True)
    return models


def data(model, *shape):
    x = selection.normal_values(0, shape)
    return x, selection.normal_values(1, model.compute_output_shape(shape))


def assert_same_weights(lean, plain, tolerance):
    for ours, theirs in zip(lean.weights, plain.weights, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=tolerance, err_msg=ours.path)


def test_fit_runs_the_kernels_in_one_buffer_and_matches_plain():
    def build(mode):
        return [keras.layers.Conv2D(5, 1), DenseBlock(3, 3, mode=mode), Transition(4, mode=mode)]

    lean, plain = pair(build, (None, None, 2))
    x, y = data(lean, 5, 4, 5, 2)  # the short last batch makes Keras retrace with an unknown size
    with (
        watched() as seen,
        mock.patch.object(execution, "execute", wraps=execution.execute) as calls,
    ):
        found = lean.fit(x, y, batch_size=3, shuffle=False, verbose=0).history["loss"]
    expected = plain.fit(x, y, batch_size=3, shuffle=False, verbose=0).history["loss"]
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    assert_same_weights(lean, plain, 1e-4)
    assert len({each.name for each in seen}) == 8

    def addresses(launcher, slot):
        chosen = [call.args for call in calls.call_args_list if call.args[0] is launcher]
        wide = [args for args in chosen if args[1][slot] and args[1][slot][1] == (3, 4, 5, 14)]
        return [args[3][slot] for args in wide]

    # The input and three layers are written to one store, which forward and backward read in place.
    written, read = addresses(moments.append, 1), addresses(pointwise.forward, 0)
    assert (len(written), len(read)) == (4, 6)
    assert len({*written, *read, *addresses(pointwise.backward, 0)}) == 1
    gradients = addresses(pointwise.backward, 2)
    assert (len(gradients), len(set(gradients))) == (3, 1)


@pytest.mark.parametrize(
    ("shape", "options", "tolerance"),
    [
        ((3, 6, 3), {"bottleneck": None, "keep_input": False, "dropout": 0.3, "seed": 1}, 1e-4),
        ((2, 3, 2, 4, 3), {"norm": None, "use_bias": True, "data_format": "channels_first"}, 1e-4),
        ((4, 4, 4, 4), {"dtype": "mixed_bfloat16"}, 1e-2),
    ],
)
def test_options_match_plain(shape, options, tolerance):
    def build(mode):
        return [DenseBlock(2, 4, mode="fast" if mode == "lean" else mode, **options)]

    lean, plain = pair(build, shape[1:])
    x, y = data(lean, *shape)
    with watched() as seen:
        found = lean.train_on_batch(x, y)
    assert "settle_gradient" in {each.name for each in seen}
    np.testing.assert_allclose(found, plain.train_on_batch(x, y), rtol=tolerance)
    assert_same_weights(lean, plain, tolerance)


def test_prediction_uses_the_kernels_and_exports_do_not(tmp_path):
    lean, plain = pair(lambda mode: [DenseBlock(1, 2, mode=mode)], (3, 3, 2))
    x, _ = data(lean, 2, 3, 3, 2)
    with watched() as seen:
        found = lean.predict(x, verbose=0)
    assert seen
    np.testing.assert_allclose(found, plain(x), atol=1e-5)
    lean.export(tmp_path, verbose=False)
    assert b"slimskip_launch" not in (tmp_path / "saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(tmp_path)
    np.testing.assert_allclose(loaded.serve(x), found, atol=1e-5)


def test_first_use_check_passes():
    assert FAMILY.obstacle("CPU:0", "float16") is None
