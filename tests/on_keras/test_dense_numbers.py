import contextlib
from unittest import mock

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slimskip.layers.keras import DenseBlock, Transition
from tests.reference import dense as reference
from tests.support import dense_cases as cases
from tests.support.on_keras import dense_tools as tools
from tests.support.on_keras import precision
from tests.support.on_keras.dense_tools import ENGINES, assert_all_close, randomise, step, twin

RENAMED = {"bias": "use_bias", "dilation": "dilation_rate"}


@pytest.fixture(autouse=True)
def real_float64():
    with precision.unrounded():
        yield


def draw_layer(data, layer_type, options, shape):
    data_format = data.draw(st.sampled_from(["channels_last", "channels_first"]))
    x = np.random.default_rng(2).standard_normal(shape)
    x = x if data_format == "channels_first" else np.moveaxis(x, 1, -1).copy()
    options = {RENAMED.get(name, name): value for name, value in options.items()}
    layer = layer_type(**options, data_format=data_format, momentum=0.75, dtype="float64")
    layer.build(x.shape)
    return randomise(layer), x


def freeze_some(data, stages):
    for sublayer in filter(None, [each for stage in stages for each in (stage.norm, stage.conv)]):
        sublayer.trainable = data.draw(st.sampled_from([True, True, True, False]))


def narrow_pieces(data):
    """Narrow pieces make small blocks take the paths of wide ones."""
    if not tools.ON_TENSORFLOW:
        from tests.support.on_torch.dense_tools import as_if_large

        return as_if_large(300) if data.draw(st.booleans()) else contextlib.nullcontext()
    width = data.draw(st.sampled_from([3, 6, 64]))
    patches, package = contextlib.ExitStack(), "slimskip.backends.tensorflow"
    patches.enter_context(mock.patch(f"{package}.dense.ops.PIECE_CHANNELS", width))
    patches.enter_context(mock.patch(f"{package}.dense.ops.LEAST_PIECE_VALUES", 0))
    device = data.draw(st.sampled_from(["CPU:0", "GPU:0"]))
    patches.enter_context(mock.patch(f"{package}.dense.choice.device_for", lambda _: device))
    return patches


def check_against_reference(data, layer, x, engine, stages, run_reference):
    training = data.draw(st.sampled_from([True, True, True, False]))
    expected = [tools.reference_stage(stage, training) for stage in stages]
    with narrow_pieces(data):
        found = step(layer, x, engine, training, known_shape=data.draw(st.booleans()))
    axis = 1 if layer.data_format == "channels_first" else -1
    output, back = run_reference(np.moveaxis(x, axis, -1), expected)
    gradient = back(np.moveaxis(tools.weights_for(found[0].shape), axis, -1))
    wanted = [np.moveaxis(each, -1, axis) for each in (output, gradient)]
    for stage, known in zip(stages, expected, strict=True):
        wanted += [known.gradients[variable.name] for variable in stage.trainable_weights]
        if stage.norm is not None:
            new = known.measured or known.old
            moved = [0.75 * old + 0.25 * value for old, value in zip(known.old, new, strict=True)]
            assert_all_close(stage.norm.get_weights()[2:], moved, 1e-10)
    assert_all_close(found, wanted, 1e-9)


def for_engine(engine, examples, test):
    """Tracing and compiling take most of the time, so those engines get fewer examples."""
    settings(max_examples=examples // {"eager": 1, "graph": 5, "xla": 10}[engine])(
        given(st.data())(test)
    )()


@pytest.mark.parametrize("engine", ENGINES)
def test_block_matches_reference(engine):
    def check(data):
        shape = data.draw(cases.shapes())
        options = data.draw(cases.block_options(len(shape) - 2))
        options |= {"dropout": 0.0, "mode": data.draw(st.sampled_from(["lean", "fast"]))}
        block, x = draw_layer(data, DenseBlock, options, shape)
        stages = [stage for layer in block.dense_layers for stage in layer.stages]
        freeze_some(data, stages)
        size = len(stages) // block.num_layers

        def run_reference(x, flat):
            layers = [flat[at : at + size] for at in range(0, len(flat), size)]
            return reference.block(x, layers, block.keep_input)

        check_against_reference(data, block, x, engine, stages, run_reference)

    for_engine(engine, 60, check)


@pytest.mark.parametrize("engine", ENGINES)
def test_transition_matches_reference(engine):
    def check(data):
        options = data.draw(cases.stage_options()) | {"out_channels": data.draw(st.integers(1, 4))}
        layer, x = draw_layer(data, Transition, options, data.draw(cases.shapes()))
        freeze_some(data, [layer.stage])
        check_against_reference(
            data, layer, x, engine, [layer.stage], lambda x, flat: reference.transition(x, *flat)
        )

    for_engine(engine, 40, check)


@settings(max_examples=20)
@given(st.data())
def test_block_matches_plain_mode_over_two_steps(data):
    shape = data.draw(cases.shapes())
    options = data.draw(cases.block_options(len(shape) - 2)) | {"seed": 3}
    block, x = draw_layer(data, DenseBlock, options, shape)
    if tools.ON_TENSORFLOW and block.data_format == "channels_first":
        return  # Keras compiles each such convolution with XLA; the reference covers the layout
    plain = twin(block, x.shape, mode="plain")
    for _ in range(2):
        assert_all_close(step(block, x), step(plain, x), 1e-9)
    assert_all_close(block.get_weights(), plain.get_weights(), 1e-9)


@pytest.mark.parametrize("engine", ENGINES)
def test_dropout_draws_the_plain_masks_and_uses_them_in_both_passes(engine):
    x = np.random.default_rng(0).standard_normal((3, 5, 4, 2))
    block = DenseBlock(2, 3, dropout=0.5, seed=7, dtype="float64")
    block.build(x.shape)
    plain = twin(randomise(block), x.shape, mode="plain")
    found = step(block, x, engine, known_shape=False)
    assert_all_close(found, step(plain, x, engine), 1e-9)
    assert 0.35 < np.mean(found[0][..., 2:] == 0) < 0.65
    assert not np.array_equal(found[0] == 0, tools.to_numpy(block(x, training=True)) == 0)


def test_transition_matches_plain_mode():
    x = np.random.default_rng(0).standard_normal((3, 5, 4, 6))
    layer = Transition(3, dtype="float64", use_bias=True)
    layer.build(x.shape)
    plain = twin(randomise(layer), x.shape, mode="plain")
    assert_all_close(step(layer, x), step(plain, x), 1e-9)
    assert_all_close(layer.get_weights(), plain.get_weights(), 1e-9)


def relative_error(actual, expected):
    actual, expected = (np.concatenate([np.ravel(x) for x in each]) for each in (actual, expected))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_mean_of_1000_keeps_its_accuracy_in_float32(engine):
    x = np.random.default_rng(0).normal(1000, 1, (16, 32, 32, 4)).astype("float32")
    block = DenseBlock(2, 4, momentum=0.0)
    block.build(x.shape)
    exact = twin(randomise(block), x.shape, dtype="float64")
    found, expected = step(block, x, engine), step(exact, x.astype("float64"))
    assert relative_error([found[0][..., 4:]], [expected[0][..., 4:]]) < 3e-4
    # Rounding at 1000 moves a few values across the ReLU's kink, which gradients feel most.
    assert relative_error(found[1:], expected[1:]) < 3e-2
    assert_all_close(block.get_weights(), exact.get_weights(), 1e-4)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("make", [lambda: DenseBlock(2, 4, use_bias=True), lambda: Transition(3)])
def test_mixed_precision_is_as_accurate_as_plain(policy, make):
    x = np.random.default_rng(0).standard_normal((4, 8, 8, 4)).astype("float32")
    layer = make()
    layer.build(x.shape)
    lean, plain = (twin(randomise(layer), x.shape, dtype=policy, mode=m) for m in ("lean", "plain"))
    exact = step(layer, x)
    found, rounded = step(lean, x, ENGINES[-1]), step(plain, x)
    for part in (slice(0, 1), slice(1, 2), slice(2, None)):
        limit = 2.5 * relative_error(rounded[part], exact[part]) + 4e-3
        assert relative_error(found[part], exact[part]) < limit
    assert_all_close(lean.get_weights(), layer.get_weights(), 1e-3)
    assert keras.backend.standardize_dtype(lean(x).dtype) == policy.removeprefix("mixed_")
