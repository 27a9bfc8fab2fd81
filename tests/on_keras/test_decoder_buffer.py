import keras
import numpy as np
import pytest
from keras import ops

from slimskip.layers.keras.step_buffer import StepBuffer
from tests.support.comparing import assert_same
from tests.support.on_keras.decoder_tools import (
    ENGINES,
    ON_TENSORFLOW,
    compiled,
    only_tensorflow,
    real_float64,  # noqa: F401
    value_and_gradients,
)

if ON_TENSORFLOW:
    import tensorflow as tf

SOURCE = np.random.default_rng(0).normal(size=(5, 2, 3))


def source(dtype="float64"):
    return ops.convert_to_tensor(SOURCE.astype(dtype), dtype)


def expected(length, axis):
    gradient = 4 * SOURCE**3 * (np.arange(5) < length)[:, None, None]
    return np.moveaxis(SOURCE[:length] ** 4, 0, axis), [gradient]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("axis", "steps", "mode"), [(0, 4, "lean"), (1, 5, "lean"), (-1, 9, "plain")]
)
def test_it_is_a_stack_in_any_order(engine, axis, steps, mode):
    def function(values):
        buffer = StepBuffer(steps, axis, mode=mode)
        for step in (2, 0, 3, 1):
            buffer = buffer.write(step, values[step] ** 2)
        return buffer.stack() ** 2

    run = compiled(lambda values: value_and_gradients(function, [values]), engine)
    for _ in range(2):
        assert_same(run(source()), expected(4, axis))


@only_tensorflow
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("ahead", "mode"), [(0, "lean"), (1, "lean"), (0, "plain")])
def test_a_loop_of_run_time_length(engine, ahead, mode):
    def function(values, length):
        buffer = StepBuffer(tf.shape(values)[0], mode=mode)
        if ahead:
            buffer = buffer.write(0, values[0] ** 2)
        for step in tf.range(ahead, length):
            buffer = buffer.write(step, values[step] ** 2)
        return buffer.stack() ** 2

    signature = [tf.TensorSpec((None, None, 3), tf.float64), tf.TensorSpec((), tf.int32)]
    run = compiled(lambda *x: value_and_gradients(function, x), engine, input_signature=signature)
    earlier = run(source(), tf.constant(5))
    assert_same(run(source(), tf.constant(3)), expected(3, 1))
    assert_same(earlier, expected(5, 1))


@only_tensorflow
@pytest.mark.parametrize("engine", ENGINES)
def test_stopping_on_a_value(engine):
    def function(values):
        _, buffer = tf.while_loop(
            lambda at, _: values[at, 0, 0] != SOURCE[3, 0, 0],
            lambda at, buffer: (at + 1, buffer.write(at, values[at] ** 2)),
            (0, StepBuffer(5)),
            maximum_iterations=5,
        )
        return buffer.stack() ** 2

    run = compiled(lambda values: value_and_gradients(function, [values]), engine)
    assert_same(run(source()), expected(3, 1))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("dtype", ["int64", "bool"])
def test_the_dtype_comes_from_the_first_write(engine, dtype):
    def function(values):
        return ops.fori_loop(
            0, 5, lambda at, into: into.write(at, values[at]), StepBuffer(5)
        ).stack()

    found = ops.convert_to_numpy(compiled(function, engine)(source(dtype)))
    assert found.dtype == dtype
    np.testing.assert_array_equal(found, SOURCE.astype(dtype).swapaxes(0, 1))


@only_tensorflow
def test_xla_returns_a_result_of_run_time_length_and_takes_a_gradient_of_it():
    @tf.function(jit_compile=True)
    def run(values, length):
        with tf.GradientTape() as tape:
            tape.watch(values)
            _, buffer = tf.while_loop(
                lambda at, _: at < length,
                lambda at, into: (at + 1, into.write(at, values * tf.cast(at, values.dtype))),
                (0, StepBuffer(9)),
                maximum_iterations=9,
            )
            result = buffer.stack()
        return result, tape.gradient(result, values, result)

    values = source("float32")[0]
    wanted = SOURCE[0][:, None] * np.arange(4)[:, None], SOURCE[0] * (1 + 4 + 9)
    assert_same(run(values, tf.constant(4)), [each.astype("float32") for each in wanted], 1e-5)


@only_tensorflow
def test_eager_writes_and_stack_share_one_allocation():
    buffer = StepBuffer(3, 0).write(0, source()[0])
    early = np.from_dlpack(buffer._data)
    late = np.from_dlpack(buffer.write(1, source()[1]).write(2, source()[2]).stack())
    assert np.shares_memory(early, late)


@only_tensorflow
@pytest.mark.parametrize("engine", ["graph", "xla"])
def test_a_write_in_each_branch_of_a_condition(engine):
    def function(values):
        buffer = StepBuffer(1)
        if values[0, 0, 0] > 0:  # noqa: SIM108
            buffer = buffer.write(0, values[1])
        else:
            buffer = buffer.write(0, values[2])
        return buffer.stack()

    assert_same(compiled(function, engine)(source()), SOURCE[1][:, None])


MISUSES = [
    ((0, 3), "from 0 to `steps` - 1"),
    ((0, 0), "written once"),
    ((0, 2), "every step from 0"),
]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("order", "message"), MISUSES)
def test_misuse_with_known_steps_is_refused_on_every_engine(engine, order, message):
    def function(values):
        return StepBuffer(3).write(order[0], values).write(order[1], values).stack()

    with pytest.raises(Exception, match=message):  # AutoGraph may change the type
        compiled(function, engine)(source())


@only_tensorflow
@pytest.mark.parametrize(("order", "message"), [*MISUSES, ((0, -1), "from 0 to")])
def test_misuse_at_run_time_raises_in_a_graph_and_gives_nan_under_xla(order, message):
    def function(values, order):
        buffer = StepBuffer(3)
        for step in order:
            buffer = buffer.write(step, values)
        return buffer.stack()

    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        compiled(function, "graph")(source(), tf.constant(order))
    found = compiled(function, "xla")(source(), tf.constant(order)).numpy()
    assert found.size
    assert np.isnan(found).all()


@pytest.mark.parametrize("engine", ENGINES)
def test_another_shape_or_dtype_is_refused(engine):
    for other, message in ((source()[0], "shape"), (source("float32"), "dtype")):
        with pytest.raises(ValueError, match=f"the {message} of the first"):
            compiled(lambda a, b: StepBuffer(2).write(0, a).write(1, b).stack(), engine)(
                source(), other
            )


@only_tensorflow
def test_another_shape_at_run_time_and_an_outdated_buffer_are_refused():
    signature = [tf.TensorSpec((None, None))] * 2
    write = tf.function(lambda a, b: StepBuffer(2, 0).write(0, a).write(1, b).stack(), signature)
    with pytest.raises(tf.errors.InvalidArgumentError, match="shape of the first"):
        write(tf.ones((2, 3)), tf.ones((3, 2)))

    def forgetful(values):
        buffer = StepBuffer(2)
        buffer.write(0, values)
        return buffer.write(1, values).stack()

    with pytest.raises(ValueError, match="outdated buffer"):
        tf.function(forgetful)(source())


def test_a_symbolic_tensor_is_refused():
    with pytest.raises(TypeError, match="inside a layer's `call`"):
        StepBuffer(2).write(0, keras.Input((3,)))
