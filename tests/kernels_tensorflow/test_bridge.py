import concurrent.futures
import ctypes
import sys
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from slimskip import SlimskipWarning
from slimskip.backends.kernels.runtime import execution, launch, selection, xla_abi, xla_handler
from slimskip.backends.tensorflow import kernel_runner
from slimskip.backends.tensorflow.kernel_runner import Family, XlaRunner
from tests.support.kernel_tools import watched
from tests.support.toy_kernels import run_toy


def trial(runner, sample, factor=2.0):
    total, source = sample((3, 5)), sample((3, 5))
    return run_toy(runner, total, source, factor)[:1] if runner else [total + 2 * source]


TOY = Family(trial)


def add_twice(total, source, *options):
    runner = TOY.runner(total, *options)
    return run_toy(runner, total, source)[0] if runner else total + 2 * source


def with_xla(function, **options):
    return tf.function(function, jit_compile=True, autograph=False, **options)


def mentions_bridge(function):
    return xla_handler.TARGET in str(function.graph.as_graph_def())


@pytest.fixture(autouse=True)
def kernels_on(monkeypatch):
    monkeypatch.setenv("SLIMSKIP_KERNELS", "on")
    monkeypatch.setattr(selection, "_warned", set())
    assert kernel_runner._register() is None
    yield
    assert "torch" not in sys.modules


@pytest.mark.parametrize("dtype", selection.FLOAT_DTYPES)
def test_several_results_in_each_dtype_at_unknown_sizes(dtype):
    unknown = [tf.TensorSpec([None, None], dtype)] * 2
    function = with_xla(lambda *given: run_toy(XlaRunner(), *given), input_signature=unknown)
    for shape in [(3, 5), (2, 7), (0, 4)]:
        total, source = (tf.cast(selection.normal_values(seed, shape), dtype) for seed in (0, 1))
        before = total.numpy().copy()
        with watched():
            found, sums = function(total, source)
        exact = tf.cast(total, tf.float32) + 2 * tf.cast(source, tf.float32)
        np.testing.assert_array_equal(found, tf.cast(exact, dtype))
        np.testing.assert_allclose(sums, tf.reduce_sum(exact, 1), atol=1e-5)
        np.testing.assert_array_equal(total, before)


def test_a_value_that_is_still_needed_is_not_overwritten():
    def function(x):
        shared = tf.exp(x)
        return add_twice(shared, x), add_twice(shared, -x), shared, add_twice(tf.zeros([1, 2]), x)

    function = with_xla(function)
    for _ in range(2):
        found = [float(each[0, 0]) for each in function(tf.ones([1, 2]))]
        np.testing.assert_allclose(found, [np.e + 2, np.e - 2, np.e, 2], rtol=1e-6)


def test_several_threads():
    function = with_xla(add_twice)
    with concurrent.futures.ThreadPoolExecutor(4) as pool, watched() as seen:
        results = list(pool.map(lambda n: function(*[tf.fill([4, 3], float(n))] * 2), range(12)))
    assert [set(each.numpy().flat) for each in results] == [{3.0 * n} for n in range(12)]
    assert len(seen) >= 12


def test_a_failure_is_raised():
    function = with_xla(lambda x: run_toy(XlaRunner(), x, x, factor='a "text" \\ é'))
    with pytest.raises(tf.errors.InternalError, match="A slimskip kernel failed"):
        function(tf.ones([2, 2]))


def test_a_program_can_name_nothing_but_a_launcher():
    function = with_xla(lambda x: XlaRunner().run(print, launch.InPlace(x)))
    with pytest.raises(tf.errors.InternalError, match="one of slimskip's launchers"):
        function(tf.ones([2, 2]))


def test_traces_leave_nothing_behind():
    def sizes():
        caches = [xla_handler._decode, kernel_runner._register]
        return [len(launch.LAUNCHERS), *(cache.cache_info().currsize for cache in caches)]

    x = tf.ones([2, 2])
    with_xla(add_twice)(x, x)
    before = sizes()
    with mock.patch.object(xla_abi, "Function", wraps=xla_abi.Function) as made:
        for _ in range(3):
            with_xla(lambda x: add_twice(x, x))(x)
    assert sizes() == before
    assert not made.called


def test_kernels_are_opt_in_and_only_for_xla(monkeypatch):
    x = tf.ones([2, 2])
    assert mentions_bridge(with_xla(add_twice).get_concrete_function(x, x))
    assert not mentions_bridge(tf.function(add_twice, autograph=False).get_concrete_function(x, x))
    assert TOY.runner(x) is None
    monkeypatch.delenv("SLIMSKIP_KERNELS")
    assert not mentions_bridge(with_xla(add_twice).get_concrete_function(x, x))


def test_a_failed_check_warns_once_and_falls_back():
    function, x = with_xla(lambda x: add_twice(add_twice(x, x, 3.0), x, 3.0)), tf.ones([2, 2])
    with pytest.warns(SlimskipWarning, match="results differ") as caught:
        np.testing.assert_array_equal(function(x), 5 * x)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("KNOWN_VERSIONS", ((0, 1),), "not a known one"),
        (
            "Api",
            type("Api", (ctypes.Structure,), {"_fields_": [("x", ctypes.c_char * 999)]}),
            "bytes",
        ),
    ],
)
def test_an_unknown_interface_warns_and_falls_back(name, value, reason, monkeypatch):
    monkeypatch.setattr(xla_abi, name, value)
    monkeypatch.setattr(kernel_runner, "_register", kernel_runner._register.__wrapped__)
    x = tf.ones([2, 2])
    with pytest.warns(SlimskipWarning, match=reason):
        np.testing.assert_array_equal(with_xla(add_twice)(x, x), 3 * x)


def test_a_buffer_of_another_size_is_not_read(monkeypatch):
    shorter = type("Buffer", (ctypes.Structure,), {"_fields_": xla_abi.Buffer._fields_[:-1]})
    monkeypatch.setattr(xla_abi, "Buffer", shorter)
    with pytest.raises(tf.errors.InternalError, match="Buffer has 48 bytes, not 40"):
        with_xla(lambda x: run_toy(XlaRunner(), x, x))(tf.ones([2, 2]))


def test_a_saved_model_never_refers_to_the_bridge(tmp_path):
    module, x = tf.Module(), tf.ones([2, 2])
    module.call = with_xla(lambda x: add_twice(x, x))
    with mock.patch.object(execution, "execute", wraps=execution.execute) as executed:
        module.call(x)
    assert executed.called
    tf.saved_model.save(module, tmp_path / "whole")
    assert b"slimskip_launch" not in (tmp_path / "whole" / "saved_model.pb").read_bytes()
    np.testing.assert_array_equal(tf.saved_model.load(tmp_path / "whole").call(x), 3 * x)
    with pytest.raises(ValueError, match="SLIMSKIP_KERNELS=off"):
        tf.saved_model.save(module, tmp_path / "traced", module.call.get_concrete_function(x))
