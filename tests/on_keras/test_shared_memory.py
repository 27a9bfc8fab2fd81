"""A tensor may share its memory with a NumPy array, which is refilled before backward."""

import re

import keras
import numpy as np
import pytest
from keras import layers

from slimskip.backends.buffers import aligned_bytes
from slimskip.conversion import convert
from slimskip.layers.keras import (
    DenseBlock,
    LinearCrossEntropy,
    Recompute,
    SkipSum,
    Transition,
)
from tests.support.comparing import assert_same
from tests.support.on_keras.decoder_tools import ENGINES, compiled
from tests.support.on_keras.skip_tools import ON_TORCH, float64, image  # noqa: F401

if ON_TORCH:
    pytest.skip("needs the TensorFlow backend", allow_module_level=True)

import tensorflow as tf

from slimskip.backends.tensorflow import internals
from tests.on_keras.test_regions_tensorflow import Calls, decoder_of, penalty

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore:`build\\(\\)` was called"),
]
WRAPS = [Recompute, lambda layer: SkipSum([layer], gate=None)]
REFUSALS = (RuntimeError, tf.errors.InvalidArgumentError)
SMALL, LARGE = (8, 8), (64, 64)


def array_of(values):
    """TensorFlow shares the memory of an aligned array."""
    array = aligned_bytes(values.nbytes).view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def shared(array):
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def waves(x):
    for _ in range(8):
        x = tf.sin(x)
    return x


def slope(layer, x, array):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x)
    array[...] = np.flip(array)
    return tape.gradient(y, x)


def variable_of(tensor):
    with tf.init_scope():
        return tf.Variable(tensor)


# Each takes an array and a tensor that was made from it outside the layer.
READS = {
    "array": lambda array, _: array,
    "view of the array": lambda array, _: tf.expand_dims(array, 0),
    "tensor": lambda _, tensor: tensor,
    "slice": lambda _, tensor: tensor[:1],
    "variable": lambda _, tensor: variable_of(tensor),
    "element": lambda _, tensor: tensor[0, 0],
    "rows": lambda _, tensor: tf.gather(tensor, [3]),
    "numpy_function": lambda array, _: tf.numpy_function(lambda: array, [], "float64"),
}


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("read", READS)
def test_a_small_array_may_be_refilled(wrap, read):
    def slope_of(wrap):
        tensor = shared(array := array_of(image(*SMALL)))
        layer = wrap(Calls(lambda x: waves(tf.subtract(x, READS[read](array, tensor)))))
        return slope(layer, tf.ones((2, *SMALL), "float64"), array)

    assert_same(slope_of(wrap), slope_of(lambda layer: layer))


@pytest.mark.parametrize("shape", [SMALL, LARGE])
def test_an_array_that_is_refilled_for_each_step_and_then_restored(shape):
    def step(frame, state, context):
        array[...] += 1
        state = tf.sin(frame + state + context)
        return state, state

    def slope_in(mode):
        decoder, x = decoder_of(step, mode=mode), tf.ones((shape[0], 4, shape[1]), "float64")
        decoder.step.build(None), decoder.head.build(None)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = decoder(x, x[:, 0], shared(array))
        array.fill(0)
        return tape.gradient(y, x)

    array = array_of(np.zeros(shape))
    if shape == SMALL:
        assert_same(slope_in("lean"), slope_in("plain"))
    else:
        with pytest.raises(RuntimeError, match=r"float64\[64, 64\].*has changed"):
            slope_in("lean")


@pytest.mark.parametrize("wrap", WRAPS)
def test_a_large_input_that_was_refilled_is_refused(wrap):
    array = array_of(image(*LARGE))
    with pytest.raises(RuntimeError, match=r"float64\[64, 64\].*has changed"):
        slope(wrap(Calls(lambda x: waves(x + 1))), shared(array), array)


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("engine", ENGINES[1:])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:32]])
def test_the_input_of_a_function_may_be_refilled(wrap, engine, view):
    def slope_of(layer):
        array = array_of(image(*LARGE))
        return slope(compiled(lambda x: layer(view(x)), engine), shared(array), array)

    layer = Calls(lambda x: waves(x + 1))
    assert_same(slope_of(wrap(layer)), slope_of(layer))


def test_a_variable_that_a_function_adds_may_be_refilled():
    def slope_of(wrap):
        bias = tf.Variable(shared(array := array_of(image(*LARGE))))
        return slope(tf.function(wrap(Calls(lambda x: waves(x + bias)))), tf.cos(bias), array)

    assert_same(slope_of(WRAPS[1]), slope_of(lambda layer: layer))


def share_kernel(layer):
    """Returns the array whose memory the first kernel now shares."""
    weight = next(each for each in layer.weights if "kernel" in each.name)
    weight.assign(shared(array := array_of(image(*weight.shape) ** 2 / 4)))
    assert np.shares_memory(array, internals.as_array(tf.convert_to_tensor(weight)))
    return array


def products():
    return keras.Sequential([layers.Dense(4, tf.sin) for _ in range(6)])


def stepping():
    dense = layers.Dense(4, tf.sin)
    layer = decoder_of(lambda frame, state, _: (dense(frame + state),) * 2, dense)
    return layer, lambda x: layer(x[..., 0], x[:, 0, 0])


def scoring():
    loss = LinearCrossEntropy(layers.Dense(7))
    return loss, lambda x: loss(x, tf.ones(x.shape[:-1], "int32"), reduction="none")


def called(layer):
    return layer, layer


def frozen(layer):
    layer.build((None, 4, 4, 4))
    layer.trainable = False
    return called(layer)


def in_a_loop(layer):
    return layer, lambda x: tf.while_loop(
        lambda _: True, lambda x: [layer(x)], [x], maximum_iterations=2
    )[0]


def in_a_branch(layer):
    return layer, lambda x: tf.cond(tf.reduce_max(x) > 0, lambda: layer(x), lambda: x)


# Each gives a layer, and how to call it.
WITH_KERNELS = {
    "converted": lambda: called(convert(keras.Sequential([keras.Input((4, 4, 4)), products()]))),
    "skips": lambda: called(WRAPS[1](products())),
    "decoder": stepping,
    "dense block": lambda: called(DenseBlock(2, 4)),
    "frozen block": lambda: frozen(DenseBlock(2, 4)),
    "head": scoring,
    "loop": lambda: in_a_loop(Recompute(products())),
    "branch": lambda: in_a_branch(Recompute(products())),
}


@pytest.mark.parametrize(
    ("kind", "engine"),
    [
        *((kind, "graph") for kind in WITH_KERNELS),
        *((kind, "eager") for kind in ("dense block", "frozen block", "head")),
        *((kind, "xla") for kind in ("converted", "dense block")),
    ],
)
def test_a_refilled_kernel_is_refused_unless_backward_has_a_copy(kind, engine):
    layer, call = WITH_KERNELS[kind]()
    x = tf.constant(image(2, 4, 4, 4))
    call(x)
    array, call = share_kernel(layer), compiled(call, engine)
    expected = slope(call, x, np.zeros(1))
    if engine == "xla" or kind == "head":  # a head reads its kernel transposed
        assert_same(slope(call, x, array), expected)
    else:
        with pytest.raises(REFUSALS, match=re.escape(f"{list(array.shape)} tensor that")):
            slope(call, x, array)


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("size", [4, 64])
def test_a_kernel_that_is_refilled_after_an_eager_pass(wrap, size):
    def gradient(layer):
        layer(x)
        array = share_kernel(layer)
        with tf.GradientTape() as tape:
            y = layer(x)
        array[...] = np.flip(array)
        return tape.gradient(y, layer.weights[0])

    x, inner = tf.constant(image(8, size)), layers.Dense(size, waves)
    if size == 4:
        assert_same(gradient(wrap(inner)), gradient(inner))
    else:
        with pytest.raises(RuntimeError, match=r"float64\[64, 64\].*has changed"):
            gradient(wrap(inner))


def test_a_step_with_both_passes_checks_nothing():
    layer, x = Recompute(products()), tf.constant(image(2, 4))
    layer(x)
    step = tf.function(lambda x: slope(layer, x, np.zeros(1)), autograph=False)
    kinds = {op.type for op in step.get_concrete_function(x).graph.get_operations()}
    assert kinds.isdisjoint({"Fingerprint", "DeepCopy"})


@pytest.mark.parametrize("same", [lambda x: x * 1, tf.function(lambda x: x)])
def test_a_refilled_input_that_an_op_hands_on_is_refused(same):
    array, layer = array_of(image(*SMALL)), WRAPS[1](Calls(lambda x: waves(x + 1)))
    with pytest.raises(REFUSALS, match=r"float64\[8, 8\].*has changed"):
        slope(tf.function(lambda x: layer(same(x))), shared(array), array)


def test_the_copy_of_an_input_has_a_second_derivative():
    layer, x = Calls(lambda x: waves(x * x)), tf.constant(image(*SMALL))
    lean = tf.function(WRAPS[1](layer))
    lean(x)
    assert_same(penalty(Calls(lean), x), penalty(layer, x))


def loss_of_features():
    loss = LinearCrossEntropy(layers.Dense(7))
    return lambda x: loss(x, tf.ones(x.shape[:-1], "int32"))


@pytest.mark.parametrize(
    "make", [lambda: DenseBlock(2, 4, keep_input=False), lambda: Transition(2), loss_of_features]
)
def test_layers_with_a_backward_of_their_own_refuse_a_refilled_input(make):
    array = array_of(image(2, 4, 4, 4))
    with pytest.raises(RuntimeError, match=r"float64\[2, 4, 4, 4\].*has changed"):
        slope(make(), shared(array), array)


def transition():
    layer = Transition(2)
    layer.build((None, None, None, 4))
    return layer


def decoder():
    layer = decoder_of(lambda frame, state, context: (tf.sin(frame + state + context),) * 2)
    return lambda x: layer(x[..., 0], x[:, 0, 0], x[:, 1, 0])


@pytest.mark.parametrize("make", [transition, loss_of_features, decoder])
def test_in_a_function_they_read_a_copy(make):
    layer, array = tf.function(make()), array_of(image(2, 4, 4, 4))
    expected = slope(layer, tf.constant(array), np.zeros(1))
    assert_same(slope(layer, shared(array), array), expected)


@pytest.mark.parametrize("kind", ["skips", "plan", "decoder"])
def test_a_graph_may_call_python_that_refills_its_result(kind):
    def refilled(x):
        array[...] = x
        return array

    def step(x):
        noise = tf.ensure_shape(tf.numpy_function(refilled, [tf.cos(x)], x.dtype), x.shape)
        return waves(x + noise)

    def gradient(layer):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x)
        return tape.gradient(y, x)

    array, x = array_of(image(*SMALL)), tf.constant(image(8, 4, 8))
    if kind == "decoder":
        layer = decoder_of(lambda frame, state, _: (step(frame + state),) * 2)
        layer.step.build(None), layer.head.build(None)
        found = tf.function(lambda: gradient(lambda x: layer(x, x[:, 0])), autograph=False)()
        layer.mode = "plain"
        assert_same(found, gradient(lambda x: layer(x, x[:, 0])))
    else:
        plain = Calls(lambda x: step(step(step(step(x[:, 0])))))
        lean = WRAPS[kind == "skips"](plain)
        assert_same(tf.function(lambda: gradient(lean), autograph=False)(), gradient(plain))
