"""On TensorFlow a step keeps to its budget, or raises before it has taken more."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import slimskip
from slimskip.conversion import convert, report, steering
from tests.support.on_keras.dense_tools import ENGINES, ON_TENSORFLOW
from tests.support.on_keras.families import batch_for

if not ON_TENSORFLOW:
    pytest.skip("needs the TensorFlow backend", allow_module_level=True)

import tensorflow as tf

from slimskip.backends.tensorflow import memory
from slimskip.backends.tensorflow.compiled_step import CompiledStep
from slimskip.backends.tensorflow.ops import costs
from slimskip.backends.tensorflow.planning.graphs.batch_limit import largest_batch


def stack_of(block, shape, depth=3):
    x = given = keras.Input(shape)
    for _ in range(depth):
        x = block(x)
    return keras.Model(given, ops.mean(layers.Flatten()(x), 1, keepdims=True))


def two_norms(x):
    """The tape holds the terms of both norms' gradients at once."""
    return layers.ReLU()(sum(layers.BatchNormalization()(layers.Dense(32)(x)) for _ in range(2)))


def attention(x):
    """Python holds the scores beyond their last reader, and so does the softmax's result."""
    return x + layers.MultiHeadAttention(4, 2, dropout=0.1, seed=0)(x, x)


def unusual_ops(x):
    real, imaginary = ops.fft((layers.Dense(32)(x), x))
    return ops.tanh(ops.cumsum(real * imaginary, 1) / 4096)


def depthwise(x):
    """On a CPU, XLA expands the kernel's gradient to one for each pair of channels."""
    return layers.DepthwiseConv2D(5, padding="same", activation="tanh")(x)


def noise(x):
    """A graph would draw that of all layers at once."""
    return layers.GaussianNoise(0.1)(layers.Dense(32, "relu")(x))


def scaled_softmax(x):
    """A graph's optimiser would scale a copy of the softmax's result in forward."""
    return layers.Dense(32)(ops.softmax(layers.Dense(128)(x) * 0.3))


def rms_norm(x):
    return layers.RMSNormalization()(layers.Dense(32, "swish")(x)) * x


def gather(x):
    return ops.take(layers.Dense(32, "tanh")(x), np.arange(x.shape[1])[::-1].copy(), 1)


def loop(x):
    def rounds(x):
        body = lambda at, x: (at + 1, tf.tanh(x) * x)  # noqa: E731
        return tf.while_loop(lambda at, x: at < 6, body, (0, x), maximum_iterations=6)[1]

    return layers.Lambda(rounds, output_shape=x.shape[1:])(layers.Dense(32)(x))


def loop_in_a_function(x):
    @tf.function
    def rounds(x):
        for _ in tf.range(8):
            x = tf.tanh(x) * x
        return x

    return layers.Lambda(lambda x: rounds(x), output_shape=x.shape[1:])(layers.Dense(32)(x))


def condition(x):
    def branch(x):
        return tf.cond(tf.reduce_max(x) > 0, lambda: tf.tanh(tf.sin(x) * x) * x, lambda: x)

    return layers.Lambda(branch, output_shape=x.shape[1:])(layers.Dense(32)(x))


def grouped(x):
    """Keras runs it as an XLA function, which stays one op."""
    return layers.Conv2D(16, 3, padding="same", groups=4, activation="relu")(x)


def dense_layer(x):
    """These become a fused block, which has a backward pass of its own."""
    made = layers.Conv2D(8, 3, padding="same")(layers.ReLU()(layers.BatchNormalization()(x)))
    return layers.Concatenate()([x, made])


def compiled(model, budget, engine):
    lean = convert(model, max_bytes=budget)
    lean.compile("sgd", "mse", run_eagerly=engine == "eager", jit_compile=engine == "xla")
    return lean


def constant_batch(model, count):
    return [tf.constant(each, "float32") for each in batch_for(model, count)]


def peak_of(lean, batch, steps=2):
    step = lambda: lean.train_on_batch(*batch)  # noqa: E731
    return max(slimskip.profile(step, warmup=0).peak_bytes for _ in range(steps))


def least_budget(model, batch, engine):
    with pytest.raises(slimskip.BudgetError) as caught:
        compiled(model, 1, engine).train_on_batch(*batch)
    return caught.value.least_bytes


@pytest.mark.parametrize(
    ("block", "shape"), [(two_norms, (512, 32)), (attention, (128, 8)), (unusual_ops, (512, 32))]
)
def test_an_eager_step_keeps_to_the_least_budget_and_to_that_of_plain_code(block, shape):
    model = stack_of(block, shape)
    batch = constant_batch(model, 8)
    tight = compiled(model, least_budget(model, batch, "eager"), "eager")
    assert peak_of(tight, batch) <= tight.max_bytes
    ample = compiled(model, report(tight).plan.plain_peak_bytes, "eager")
    assert 1.5 * tight.max_bytes < ample.max_bytes
    assert peak_of(ample, batch) <= ample.max_bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("block", "shape", "depth", "engine"),
    [
        (noise, (64, 32), 10, "graph"),
        (scaled_softmax, (64, 32), 6, "graph"),
        (rms_norm, (64, 32), 10, "graph"),
        (loop, (64, 32), 3, "graph"),
        (condition, (64, 32), 4, "graph"),
        (grouped, (32, 32, 16), 2, "eager"),
        (loop_in_a_function, (64, 32), 3, "eager"),
        (gather, (64, 32), 10, "eager"),
        (dense_layer, (32, 32, 16), 4, "eager"),
    ],
)
def test_budgets_hold_where_tensorflow_takes_more_than_the_ops_show(block, shape, depth, engine):
    model = stack_of(block, shape, depth)
    batch = constant_batch(model, 32)
    tight = compiled(model, least_budget(model, batch, engine), engine)
    assert peak_of(tight, batch) <= tight.max_bytes
    ample = compiled(model, report(tight).plan.plain_peak_bytes, engine)
    assert peak_of(ample, batch) <= ample.max_bytes


@pytest.mark.parametrize("engine", ENGINES)
def test_a_budget_of_a_few_kilobytes_holds_from_the_step_that_traces(engine):
    model = stack_of(attention, (6, 8), 1)
    batch = constant_batch(model, 2)
    lean = compiled(model, least_budget(model, batch, engine), engine)
    assert peak_of(lean, batch) <= lean.max_bytes


CUTS = {
    "last step": lambda x: x + tf.square(tf.transpose(x, [1, 0, 2])[-1])[:, None],
    "split": lambda x: tf.tile(tf.square(tf.split(x, 4)[1]), [4, 1, 1]),
    "unstack": lambda x: x + tf.square(tf.unstack(x)[5]) * tf.unstack(x, axis=-3)[7],
}
# These look like such cuts by their shapes.
COPIES = {
    "strides": lambda x: tf.concat([tf.square(x[::2]), x[1::2] * x[:, 5]], 0) * x[::-1],
    "unstack columns": lambda x: x + tf.square(tf.unstack(x[:, :32], axis=1)[5][0]),
}


@pytest.mark.parametrize("engine", ENGINES[:2])
@pytest.mark.parametrize("cut", [*CUTS, *COPIES])
def test_a_cut_along_the_first_axis_keeps_its_whole_source(cut, engine):
    keras.utils.set_random_seed(0)
    shape, function = (32, 32), (CUTS | COPIES)[cut]
    model = stack_of(lambda x: layers.Lambda(function, shape)(layers.Dense(32)(x) / 2), shape, 8)
    batch = constant_batch(model, 32)
    lean = compiled(model, least_budget(model, batch, engine), engine)
    least_share = 0.5 if cut in CUTS else 0.4
    for_tensors = lean.max_bytes - costs.fixed_scratch("MatMul")  # which grows with the cores
    assert least_share * for_tensors < peak_of(lean, batch, 1) <= lean.max_bytes

    def gradients(model):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(batch[0]))
        return tape.gradient(loss, model.trainable_weights)

    own = (gradients if engine == "eager" else tf.function(gradients))(lean)
    for found, expected in zip(own, gradients(model), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())


def with_a_loop(loop):
    def block(x):
        return layers.Lambda(loop, (64, 32))(layers.Dense(32)(x))

    return stack_of(block, (64, 32), 1)


def test_a_budget_refuses_a_loop_of_unknown_length():
    def halve(x):
        return tf.while_loop(lambda x: tf.reduce_max(x) > 1, lambda x: (tf.tanh(x) * x,), (x,))[0]

    model = with_a_loop(halve)
    with pytest.raises(ValueError, match="maximum_iterations"):
        compiled(model, "1GiB", "graph").train_on_batch(*constant_batch(model, 4))


def test_a_loop_that_only_counts_needs_no_maximum():
    def every_third_row(x):
        def body(at, x):
            return at + 3, tf.tanh(x) * x + 1

        rows = tf.shape(x)[1]
        return tf.while_loop(lambda at, _: at < rows, body, (0, x))[1]

    def as_many_rounds(x):
        return tf.while_loop(
            lambda _: True, lambda x: (tf.tanh(x) * x + 1,), (x,), maximum_iterations=22
        )[0]

    model = with_a_loop(every_third_row)
    batch = constant_batch(model, 16)
    least = least_budget(model, batch, "graph")
    assert least == pytest.approx(least_budget(with_a_loop(as_many_rounds), batch, "graph"), 0.01)
    assert 22 * batch[0].numpy().nbytes < peak_of(compiled(model, least, "graph"), batch) <= least


@pytest.mark.slow
def test_a_compiled_step_keeps_to_the_least_budget_also_with_a_smaller_batch():
    model = stack_of(depthwise, (8, 8, 128), 2)
    batch = constant_batch(model, 16)
    lean = compiled(model, least_budget(model, batch, "xla"), "xla")
    assert 0.9 * lean.max_bytes < peak_of(lean, batch, 1) <= lean.max_bytes
    assert peak_of(lean, [each[:15] for each in batch], 1) <= lean.max_bytes


@pytest.mark.parametrize("engine", ENGINES[1:])
def test_a_trace_for_any_batch_size_refuses_what_would_not_fit(engine):
    model = stack_of(layers.Dense(32, "tanh"), (256, 32), 8)
    lean = convert(model, max_bytes="4MiB")

    @tf.function(input_signature=[tf.TensorSpec((None, 256, 32))], jit_compile=engine == "xla")
    def step(x):
        with tf.GradientTape() as tape:
            y = lean(x)
        return tape.gradient(y, model.trainable_weights)

    step.get_concrete_function()
    limit = int(report(lean).plan.assumes.split()[-1])
    x = tf.ones((limit + 1, 256, 32))
    fitting = x[:limit]
    assert 2**21 < slimskip.profile(lambda: step(fitting), warmup=0).peak_bytes <= 2**22
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"batch.of.at.most.{limit}"):
        step(x)


def gradients_in_a_graph(model, shape):
    @tf.function(input_signature=[tf.TensorSpec(shape)])
    def step(x):
        with tf.GradientTape() as tape:
            y = model(x)
        return tape.gradient(y, model.trainable_weights)

    return step


def test_open_sizes_do_not_lose_the_saving():
    """The gradients then read their tensors' shapes as the graph runs."""
    model, x = stack_of(rms_norm, (None, 32), 6), tf.ones((32, 64, 32))

    def peak(shape):
        step = gradients_in_a_graph(convert(model), shape)
        return slimskip.profile(lambda: step(x)).peak_bytes

    assert peak((None, None, 32)) < 1.4 * peak(x.shape)


def test_a_recurrent_layer_keeps_a_budget_for_any_batch_size():
    model = stack_of(layers.SimpleRNN(32, return_sequences=True), (64, 32), 1)
    lean = convert(model, max_bytes="4MiB")
    step = gradients_in_a_graph(lean, (None, 64, 32))
    step.get_concrete_function()
    x = tf.random.stateless_normal((int(report(lean).plan.assumes.split()[-1]), 64, 32), (0, 0))
    assert slimskip.profile(lambda: step(x)).peak_bytes <= 2**22
    for own, expected in zip(step(x), gradients_in_a_graph(model, x.shape)(x), strict=True):
        np.testing.assert_allclose(own, expected, 1e-4, 1e-6)


@pytest.mark.parametrize("engine", ENGINES[1:])
@pytest.mark.parametrize("loss", [tf.square, tf.identity])  # the latter's gradient is a constant
def test_a_function_of_your_own_raises_the_budget_error_and_keeps_to_its_least(loss, engine):
    model, x = stack_of(layers.Dense(32, "tanh"), (256, 32)), tf.random.normal((512, 256, 32))

    def step_under(budget):
        lean = convert(model, max_bytes=budget)

        def step(x):
            with tf.GradientTape() as tape:
                y = loss(lean(x))
            return y, tape.gradient(y, model.trainable_weights)

        return tf.function(step, jit_compile=engine == "xla")

    with pytest.raises(slimskip.BudgetError) as caught:
        step_under(1)(x)
    step, least = step_under(caught.value.least_bytes), caught.value.least_bytes
    assert max(slimskip.profile(lambda: step(x)).peak_bytes for _ in range(5)) <= least


def test_a_step_whose_compiler_does_not_tell_its_peak_keeps_to_its_least(monkeypatch):
    monkeypatch.setattr(CompiledStep, "measure", lambda self: None)
    model = stack_of(layers.Dense(32, "tanh"), (256, 32))
    batch = constant_batch(model, 64)
    lean = compiled(model, least_budget(model, batch, "xla"), "xla")
    with pytest.warns(slimskip.SlimskipWarning, match="only by an estimate"):
        assert peak_of(lean, batch) <= lean.max_bytes


def test_an_automatic_budget_goes_by_the_compilers_own_count(monkeypatch):
    model = stack_of(layers.Dense(32, "tanh"), (256, 32), 8)
    batch = constant_batch(model, 64)
    least = least_budget(model, batch, "xla")
    monkeypatch.setattr(steering, "_FIRST_STEP_BYTES", 0)
    monkeypatch.setattr(memory, "free_bytes", lambda layer: int(1.25 * least))
    lean = compiled(model, "auto", "xla")
    peak, plan = peak_of(lean, batch), report(lean).plan
    assert 0.9 * plan.peak_bytes < peak <= plan.peak_bytes <= plan.automatic_bytes
    monkeypatch.setattr(memory, "free_bytes", lambda layer: int(0.9 * least))
    with pytest.raises(slimskip.BudgetError, match="Free some memory"):
        compiled(model, "auto", "xla").train_on_batch(*batch)


def test_other_unknown_sizes_warn():
    lean = convert(keras.Sequential([keras.Input((None, 4)), layers.Dense(4)]), max_bytes="1GiB")

    def step(x):
        with tf.GradientTape():
            return lean(x)

    with pytest.warns(slimskip.SlimskipWarning, match="`max_bytes` cannot be checked"):
        tf.function(step, autograph=False).get_concrete_function(tf.TensorSpec((2, None, 4)))


@pytest.mark.parametrize("budget", [1000, 1012, 1100, 5000, 10**6])
@pytest.mark.parametrize("power", [1, 2])
def test_the_largest_batch_fits_and_is_nearly_the_largest(power, budget):
    peaks = 1000 + 7 * np.arange(2**16 + 1) ** power
    largest = int(np.sum(peaks[1:] <= budget))
    found = largest_batch(lambda batch: int(peaks[batch]), budget) or 0
    assert {1: 0.98, 2: 0.5}[power] * largest <= found <= largest


def penalty(model, x):
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = model(x)
        loss = tf.square(inner.gradient(y, x))
    return outer.gradient(loss, model.trainable_weights)


def two_gradients(model, x):
    with tf.GradientTape(persistent=True) as tape:
        y = model(x)
        losses = y, tf.square(y)
    return [tape.gradient(loss, model.trainable_weights) for loss in losses]


def jacobian(model, x):
    with tf.GradientTape() as tape:
        y = model(x)
    return tape.jacobian(y, model.trainable_weights)


def in_a_condition(model, x):
    with tf.GradientTape() as tape:
        y = tf.cond(tf.reduce_max(x) > 0, lambda: model(x), lambda: x[:, 0, :1])
    return tape.gradient(y, model.trainable_weights)


@pytest.mark.parametrize("step", [penalty, two_gradients, jacobian, in_a_condition])
def test_the_order_that_a_budget_imposes_on_a_graph_changes_no_gradient(step):
    model = stack_of(lambda x: layers.Dense(32, "tanh")(x), (256, 32), 8)
    x, lean = tf.random.stateless_normal((4, 256, 32), (0, 0)), convert(model, max_bytes="1MiB")
    found = tf.function(lambda x: step(lean, x))(x)
    assert report(lean).plan.recomputed > 0
    for own, expected in zip(*map(tf.nest.flatten, (found, step(model, x))), strict=True):
        assert np.linalg.norm(own - expected) <= 1e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_an_eager_step_does_not_copy_a_table_that_has_had_a_sparse_update(is_frozen):
    def model_after_a_step():
        keras.utils.set_random_seed(0)
        embedding = layers.Embedding(20_000, 64)
        model = keras.Sequential([keras.Input((8,), dtype="int32"), embedding, layers.Dense(1)])
        model.compile("sgd", "mse", run_eagerly=True)
        model.train_on_batch(*batch)
        embedding.trainable = not is_frozen
        model.compile("sgd", "mse", run_eagerly=True)
        return model

    batch = [tf.reshape(tf.range(64), (8, 8)), tf.ones((8, 8, 1))]
    plain, model = model_after_a_step(), model_after_a_step()
    lean = compiled(model, least_budget(model_after_a_step(), batch, "eager"), "eager")
    assert peak_of(lean, batch, 3) <= min(lean.max_bytes, peak_of(plain, batch, 3) // 10)
    for found, expected in zip(lean.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("engine", ["eager", "graph"])
@pytest.mark.parametrize("dtype", ["mixed_float16", "mixed_bfloat16", "float64"])
def test_a_convolution_in_a_dtype_that_onednn_may_lack_keeps_to_the_least_budget(dtype, engine):
    convolutions = [layers.Conv2D(4, 3, activation="tanh", dtype=dtype) for _ in range(2)]
    model = keras.Sequential([keras.Input((16, 16, 3)), *convolutions])
    model.add(layers.GlobalAveragePooling2D())
    batch = constant_batch(model, 16)
    lean = compiled(model, least_budget(model, batch, engine), engine)
    assert peak_of(lean, batch) <= lean.max_bytes
