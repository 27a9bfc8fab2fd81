import copy
import json
import zipfile
from functools import partial

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

from slimskip import SlimskipWarning
from slimskip.conversion import convert, register_rule, report, verify
from slimskip.profiling import profile
from tests.support.on_keras import precision
from tests.support.on_keras.convert_tools import (
    FAMILIES,
    SHAPE,
    TOLERANCE,
    applications_style,
    assert_same_step,
    head,
    image,
    images,
    model_of,
    pair,
    pairwise,
    parts,
    randomised,
    stage,
    step,
)
from tests.support.on_keras.dense_tools import (
    ON_TENSORFLOW,
    assert_all_close,
    tensorflow_only,
    to_numpy,
)

pytestmark = pytest.mark.filterwarnings("ignore:Recomputing saves less")


@pytest.fixture(autouse=True)
def float64():
    with precision.float64_by_default():
        yield


@pytest.fixture
def float32(float64):
    keras.config.set_dtype_policy("float32")
    keras.config.set_floatx("float32")


def fitted(model, steps):
    model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "mse", jit_compile=False)
    x, y = images(count=4 * steps), images((3,), count=4 * steps)
    losses = [
        model.train_on_batch(*batch)
        for batch in zip(*(np.split(each, steps) for each in (x, y)), strict=True)
    ]
    return [np.array(losses), *model.get_weights()]


@pytest.mark.parametrize("family", FAMILIES)
def test_twenty_steps_give_the_same_losses_and_weights(family):
    body, expected = FAMILIES[family]
    plain, lean = pair(body)
    assert parts(lean) == expected
    assert_all_close(fitted(lean, 20), fitted(plain, 20), TOLERANCE)
    assert_same_step(plain, lean, training=False)


@pytest.mark.parametrize("mode", ["fast", "plain"])
def test_the_other_modes_take_the_same_step(mode):
    assert_same_step(*pair(applications_style, mode))


@tensorflow_only
def test_bitwise_fuses_nothing_and_is_stored_only_if_true(float32, tmp_path):
    plain, original = (randomised(model_of(applications_style)) for _ in range(2))
    lean = convert(original, bitwise=True)
    assert_all_close(step(lean, images()), step(plain, images()), 0)
    reasons = {(finding.path, finding.reason) for finding in report(lean).findings}
    assert reasons == {("planned", "`bitwise=True` allows only recomputing")}
    lean.save(tmp_path / "lean.keras")
    assert keras.saving.load_model(tmp_path / "lean.keras").bitwise
    lean.bitwise = False
    assert "bitwise" not in lean.get_config() and parts(lean) == FAMILIES["applications"][1]


def test_under_xla():
    assert_same_step(*pair(applications_style), engine="xla")


def test_densenet121_is_covered_whole(float32):
    found = parts(keras.applications.DenseNet121(weights=None, include_top=False))
    assert found == [
        *["dense block fused", "transition fused"] * 3,
        "dense block fused",
    ]


@settings(max_examples=12)
@given(st.data())
def test_any_tensor_of_a_block_can_be_tapped(data):
    listed, first = data.draw(st.booleans()), data.draw(st.booleans())
    taps = data.draw(st.sets(st.integers(0, 8), min_size=1, max_size=3))

    def body(x):
        features, seen = [x], []
        for _ in range(4):
            inner = layers.ReLU()(x)
            new = layers.Conv2D(2, 1)(inner)
            features = [new, *features] if first else [*features, new]
            x = layers.Concatenate()(features if listed else [new, x] if first else [x, new])
            seen += [x, new, inner]
        early, *others = (seen[tap] for tap in taps)
        return [layers.Conv2D(1, 1)(early) * layers.Conv2D(1, 1)(x), *others]

    assert_same_step(*pair(body, shape=(3, 4, 2)))


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("tap", [0, 1, 2, 3])
@pytest.mark.parametrize("through", [lambda x: x, lambda x: layers.Activation("linear")(x)])
def test_a_tapped_tensor_has_the_gradient_that_grad_cam_asks_for(through, tap, listed):
    def body(x):
        features = [layers.Conv2D(2, 1)(x), layers.Conv2D(2, 1)(x)]
        x = layers.Concatenate()(features)
        seen = [x, features[0]]
        for _ in range(3):
            features.append(stage(x, 2))
            x = layers.Concatenate()(features if listed else [x, features[-1]])
            seen += [x, features[-1]]
        return [through(seen[tap]), head(x)]

    def gradient(model):
        if not ON_TENSORFLOW:
            import torch

            features, logits = model(images())
            return [to_numpy(torch.autograd.grad(logits.sum(), features)[0])]
        import tensorflow as tf

        with tf.GradientTape() as tape:
            features, logits = model(images())
        return [to_numpy(tape.gradient(logits, features))]

    assert_all_close(*map(gradient, pair(body)), TOLERANCE)


def test_a_block_whose_features_are_joined_again_later_is_fused():
    def body(x):
        new = []
        for _ in range(2):
            new.append(stage(x, 2))
            x = layers.Concatenate()([x, new[-1]])
        return [x, layers.Concatenate()(new)]

    plain, lean = pair(body)
    assert parts(lean) == ["dense block fused"]
    assert_same_step(plain, lean)


def test_a_tapped_transition_and_stem():
    def body(x):
        stem = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(3, 3)(x)))
        projected = stage(pairwise(layers.MaxPooling2D()(stem)), 2, 1)
        return {
            "stem": stem,
            "projected": projected,
            "pooled": layers.AveragePooling2D(2)(projected),
        }

    plain, lean = pair(body)
    assert parts(lean) == ["dense block fused", "transition planned"]
    assert_same_step(plain, lean)


@pytest.mark.parametrize("where", ["backbone", "inside", "before"])
def test_an_explicit_training_argument_reaches_the_same_layers(where):
    def body(x):
        if where == "backbone":
            return pairwise(model_of(pairwise)(x, training=False))
        if where == "before":
            x = layers.BatchNormalization()(x, training=False)
        x = pairwise(x, 1)
        if where == "inside":
            x = layers.Concatenate()([x, stage(layers.BatchNormalization()(x, training=False), 2)])
        return layers.BatchNormalization()(pairwise(x, 1))

    assert_same_step(*pair(body))


def test_a_direct_call_does_not_leave_later_calls_in_training():
    plain, lean = pair(pairwise)
    x, dropout = keras.ops.convert_to_tensor(images()), layers.Dropout(0.5)
    assert_all_close([to_numpy(lean.call(x))], [to_numpy(plain.call(x))], TOLERANCE)
    dropout(x, training=True)
    np.testing.assert_array_equal(to_numpy(dropout(x)), images())

    plain, lean = pair(lambda x: pairwise(layers.BatchNormalization()(x, training=True)))
    with pytest.warns(SlimskipWarning, match="less memory is saved"):
        assert_all_close([to_numpy(lean.call(x))], [to_numpy(plain.call(x))], TOLERANCE)


def test_freezing_is_read_on_every_call():
    plain, lean = pair(applications_style)
    step(lean, images()), step(plain, images())
    for model in (plain, lean):
        for name in ("a_0_bn", "b_1_conv", "c_bn"):
            model.get_layer(name).trainable = False
    assert_same_step(plain, lean)
    original = model_of(pairwise)
    original.layers[1].trainable = False
    assert len(convert(original).trainable_weights) == len(original.trainable_weights) == 4
    original.trainable = False
    assert not convert(original).trainable


def test_layers_shared_by_two_towers():
    def body(x):
        shared = [(layers.BatchNormalization(momentum=0.5), layers.Conv2D(2, 1)) for _ in range(2)]
        outputs = []
        for y in (x, x * 2):
            for norm, convolution in shared:
                y = layers.Concatenate()([y, convolution(keras.ops.relu(norm(y)))])
            outputs.append(y)
        return outputs

    plain, lean = pair(body)
    assert parts(lean) == ["dense block fused"] * 2
    assert_same_step(plain, lean)


def test_three_dimensions_with_channels_first():
    def body(x):
        options = {"padding": "same", "data_format": "channels_first"}
        for _ in range(2):
            y = layers.ReLU()(layers.BatchNormalization(axis=1)(x))
            x = layers.Concatenate(axis=1)([x, layers.Conv3D(2, 3, **options)(y)])
        y = layers.Conv3D(2, 1, **options)(layers.ReLU()(layers.BatchNormalization(axis=1)(x)))
        return layers.AveragePooling3D(2, **options)(y)

    keras.config.set_dtype_policy("float32")  # TensorFlow has no 3-D average pool in float64
    plain, lean = pair(body, shape=(3, 4, 4, 6))
    assert parts(lean) == ["dense block fused", "transition fused"]
    assert_all_close(*(step(model, images((3, 4, 4, 6))) for model in (lean, plain)), 1e-3)


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (lambda x: stage(x, 2, renorm=True), "renormalising"),
        (lambda x: stage(x, 2, axis=1), "no hand-written pass"),
        (lambda x: layers.Conv2D(2, 1)(layers.ReLU(dtype="float16")(x)), "dtype policy"),
        (lambda x: layers.Conv2D(2, 1)(layers.ReLU(max_value=0.5)(x)), "ReLU, Conv2D"),
        (lambda x: layers.Conv2D(2, 1, activation="tanh")(layers.ReLU()(x)), "ReLU, Conv2D"),
        (lambda x: layers.Conv2D(5, 1, groups=5)(layers.ReLU()(x)), "ReLU, Conv2D"),
    ],
)
def test_layers_that_are_not_exactly_known_are_planned(odd, words):
    def body(x):
        x = pairwise(x, 1)
        return layers.Concatenate()([x, odd(x)])

    plain, lean = pair(body)
    [finding] = report(lean).findings
    assert finding.path == "planned" and words in finding.reason
    assert_all_close(step(lean, images()), step(plain, images()), 2e-3)


@pytest.mark.filterwarnings("ignore::slimskip.SlimskipWarning")
def test_regularisers_count_once():
    def body(x):
        for _ in range(2):
            convolution = layers.Conv2D(2, 1, kernel_regularizer="l2", activity_regularizer="l2")
            x = layers.Concatenate()([x, convolution(layers.ReLU()(x))])
        return x

    plain, lean = pair(body)
    assert_same_step(plain, lean)
    assert len(lean.losses) == len(plain.losses) == 4


@pytest.mark.filterwarnings("ignore:.*mask attached")
def test_a_mask_is_honoured():
    plain, lean = pair(pairwise)
    mask = keras.ops.convert_to_tensor(images()[..., 0] > 0)
    assert_same_step(plain, lean, mask=mask)


def test_mixed_precision(float32):
    exact = step(pair(applications_style)[0], images(), training=False)
    keras.config.set_dtype_policy("mixed_bfloat16")
    plain, lean = pair(applications_style)
    assert parts(lean) == FAMILIES["applications"][1]
    assert keras.backend.standardize_dtype(lean(images()).dtype) == "bfloat16"
    errors = [
        sum(
            np.abs(a - b).sum()
            for a, b in zip(step(each, images(), training=False), exact, strict=True)
        )
        for each in (plain, lean)
    ]
    assert errors[1] < 3 * errors[0]


def test_it_trains_the_original_and_saves_reloads_and_exports(tmp_path, float32):
    original = randomised(model_of(applications_style))
    original.compile("adam", "mse", metrics=["mae"], jit_compile=False)
    before = original.get_weights()
    lean = convert(original, mode="fast")
    assert lean.optimizer is original.optimizer
    assert all(a is b for a, b in zip(lean.weights, original.weights, strict=True))
    history = lean.fit(images(count=6), images((3,), count=6), batch_size=4, verbose=0).history
    assert set(history) == {"loss", "mae"}
    assert not any(map(np.array_equal, before, original.get_weights()))
    expected = to_numpy(original(images()))

    lean.save(tmp_path / "lean.keras")
    config = json.loads(zipfile.ZipFile(tmp_path / "lean.keras").read("config.json"))
    assert config["registered_name"] == "slimskip>ConvertedModel"
    assert set(config["config"]) == {*original.get_config(), "mode"}
    for loaded in (keras.saving.load_model(tmp_path / "lean.keras"), copy.deepcopy(lean)):
        assert (loaded.mode, parts(loaded)) == ("fast", parts(lean))
        assert int(loaded.optimizer.iterations.numpy()) == 2
        assert_all_close([to_numpy(loaded(images()))], [expected], 1e-5)

    lean.save_weights(tmp_path / "lean.weights.h5")
    original.save_weights(tmp_path / "plain.weights.h5")
    for name, wrap in (("lean", lambda model: model), ("plain", convert)):
        fresh = wrap(model_of(applications_style))
        fresh.load_weights(tmp_path / f"{name}.weights.h5")
        assert_all_close(fresh.get_weights(), original.get_weights(), 0)

    if ON_TENSORFLOW:
        import tensorflow as tf

        lean.export(tmp_path / "exported", verbose=False)
        exported = tf.saved_model.load(tmp_path / "exported")
        served = exported.serve(images().astype("float32"))
        assert_all_close([to_numpy(served)], [expected], 1e-5)


def test_a_converted_backbone_inside_another_model_is_saved_lean(tmp_path):
    model = keras.Sequential([image(), convert(model_of(pairwise)), layers.Conv2D(1, 1)])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert parts(loaded.layers[0]) == ["dense block fused"]
    assert_same_step(model, convert(loaded))


def test_sizes_may_be_unknown():
    plain, lean = pair(applications_style, shape=(None, None, 3))
    for shape in (SHAPE, (7, 9, 3)):
        assert_same_step(plain, lean, images(shape))


def test_a_keras_layer_takes_no_rule():
    with pytest.raises(TypeError, match="converted by their structure"):
        register_rule(layers.ReLU)


def test_the_peak_falls(float32):
    plain, lean = pair(lambda x: head(pairwise(x, 12)), shape=(64, 64, 8))
    x = images((64, 64, 8), count=16)
    peaks = [profile(lambda model=model: step(model, x)).peak_bytes for model in (plain, lean)]
    assert peaks[0] > 3 * peaks[1]


def test_verify_passes_and_leaves_no_trace(float32):
    original = randomised(model_of(FAMILIES["from a list"][0]))
    before = [to_numpy(each) for each in original.variables]
    result = verify(original, convert(original), images(), rounds=1)
    assert result.ok and result.statistics.count == 4 and result.lean.peak_bytes > 0
    assert_all_close([to_numpy(each) for each in original.variables], before, 0)


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16", "mixed_float16"])
def test_verify_catches_a_halved_gradient_of_a_weight_or_of_the_input(float32, policy):
    keras.config.set_dtype_policy(policy)
    first = keras.Sequential([layers.Conv2D(4, 3, padding="same"), layers.BatchNormalization()])
    rest = randomised(model_of(lambda x: head(pairwise(x)), (10, 12, 4)))

    def halved(x):
        return x / 2 + keras.ops.stop_gradient(x / 2)

    plain = model_of(lambda x: rest(first(x)))
    assert verify(plain, convert(plain), images(), rounds=1)
    result = verify(plain, model_of(lambda x: rest(halved(first(x)))), images(), rounds=1)
    assert result.outputs.ok and not result.gradients.ok
    found = verify(plain, model_of(lambda x: rest(first(halved(x)))), images(), rounds=1).gradients
    assert not found.ok and "input 0" in (found.worst, *found.undecided)
    assert {layer.dtype_policy.name for layer in first.layers} == {policy}


def test_verify_is_sharp_in_float64():
    plain, lean = pair(pairwise)
    assert verify(plain, lean, images(), rounds=1)
    lean.layers[1].epsilon += 1e-7
    assert not verify(plain, lean, images(), rounds=1).gradients.ok


@pytest.mark.parametrize(
    ("loss", "error", "message"),
    [
        (lambda y: 1.0, TypeError, "must return a tensor"),
        (lambda y: keras.ops.stop_gradient(keras.ops.sum(y)), ValueError, "differentiable"),
    ],
)
def test_verify_refuses_a_loss_without_gradients(loss, error, message):
    with pytest.raises(error, match=f"{message}.*Received: "):
        verify(*pair(pairwise), images(), loss=loss)


def test_verify_catches_the_double_update_of_remat(float32):
    class Block(keras.Layer):
        def __init__(self, remat):
            super().__init__()
            self.norm, self.remat = layers.BatchNormalization(momentum=0.9), remat

        def build(self, shape):
            self.norm.build(shape)

        def call(self, x, training=False):
            def run(x):
                return keras.ops.square(self.norm(x, training=training))

            return keras.remat(run)(x) if self.remat else run(x)

        def compute_output_shape(self, shape):
            return shape

    models = [
        randomised(model_of(lambda x, remat=remat: Block(remat)(layers.Conv2D(2, 1)(x))))
        for remat in (False, True)
    ]
    result = verify(*models, images(), rounds=1)
    assert result.outputs.ok and not result.statistics.ok


@pytest.mark.filterwarnings("ignore:.*has a call with `training=True`")
@pytest.mark.parametrize("training", [True, False, None])
@pytest.mark.parametrize("pinned", [True, False])
def test_a_models_training_meets_a_layers_own_as_in_this_version_of_keras(training, pinned):
    def body(x):
        x = layers.Concatenate()([x, layers.Dropout(0.3, seed=1)(stage(x, 2))])
        x = layers.Dropout(0.3, seed=2)(pairwise(x, 1), training=pinned)
        return layers.Add()([x, layers.Dropout(0.3, seed=3)(stage(x, 7)), stage(x, 7, 1)])

    assert_same_step(*pair(body), training=training)


@pytest.mark.slow
@pytest.mark.skipif(ON_TENSORFLOW, reason="needs `torch.compile`")
@pytest.mark.filterwarnings("ignore:Dynamo")
def test_jit_compile_on_torch_keeps_the_plan(monkeypatch):
    import torch

    def trained(is_lean):
        keras.utils.set_random_seed(0)
        middle = (layers.Activation("tanh") for _ in range(16))
        model = keras.Sequential([keras.Input((8,)), layers.Dense(64), *middle, layers.Dense(8)])
        model = convert(model) if is_lean else model
        model.compile("sgd", "mse", jit_compile=is_lean)
        for _ in range(2):
            model.train_on_batch(x, x)
        return model

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    x = np.random.default_rng(0).normal(size=(1024, 8)).astype("float32")
    with pytest.warns(SlimskipWarning, match="runs uncompiled in training"):
        lean = trained(True)
    assert_all_close(lean.get_weights(), trained(False).get_weights(), 1e-6)
    assert report(lean).plan.peak_bytes < 0.5 * report(lean).plan.plain_peak_bytes
