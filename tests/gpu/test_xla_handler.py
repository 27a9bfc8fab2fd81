"""The XLA handler's CUDA half, through JAX, which has the same interface as TensorFlow.

Under GPU_DRY_RUN=1 it rehearses with the host half and the interpreter.
"""

import functools
import os

import numpy as np
import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax = pytest.importorskip("jax")
if not os.environ.get("GPU_DRY_RUN") and jax.default_backend() != "gpu":
    pytest.skip("needs JAX on a GPU", allow_module_level=True)

from slimskip.backends.kernels.dense import moments, pointwise  # noqa: E402
from slimskip.backends.kernels.runtime import selection, xla_handler  # noqa: E402
from slimskip.backends.kernels.runtime.launch import InPlace, New  # noqa: E402
from tests.support.toy_kernels import run_toy  # noqa: E402


@functools.cache
def register():
    platform, name = ("CUDA", "CUDA") if jax.default_backend() == "gpu" else ("Host", "cpu")
    capsule = jax.ffi.pycapsule(xla_handler.HANDLERS[platform])
    jax.ffi.register_ffi_target(xla_handler.TARGET, capsule, platform=name)


class JaxRunner:
    def run(self, launcher, *operands, **settings):
        register()
        arguments, written, aliases = xla_handler.arguments_of(operands)
        kinds = [each.tensor if isinstance(each, InPlace) else each for each in written]
        results = [jax.ShapeDtypeStruct(each.shape, jax.numpy.dtype(each.dtype)) for each in kinds]
        overwritten = {argument: result for result, argument in aliases.items()}
        call = jax.ffi.ffi_call(xla_handler.TARGET, results, input_output_aliases=overwritten)
        request = xla_handler.encode(launcher, operands, settings)
        return call(*arguments, **{xla_handler.ATTRIBUTE: request})

    def shape(self, tensor):
        return tensor.shape


def sample(seed, shape, dtype):
    return jax.numpy.asarray(selection.normal_values(seed, shape), dtype)


@pytest.mark.parametrize("dtype", selection.FLOAT_DTYPES)
def test_kernels_keep_their_order_among_xlas_own(dtype):
    @jax.jit
    def function(total, source):
        for _ in range(3):
            total = run_toy(JaxRunner(), -total, source)[0]
        return total

    total, source = (jax.numpy.round(4 * sample(seed, (9, 1500), dtype)) for seed in (0, 1))
    np.testing.assert_array_equal(function(total, source), 2 * source - total)


def test_a_dense_layer_writes_and_reads_one_buffer():
    @jax.jit
    def function(x, kernel):
        run, vector = JaxRunner().run, New((64,), "float32")
        operands = (New((2, 50, 64), "bfloat16"), vector, vector, New((8, 2, 32), "float32"))
        store, mean, variance, _ = run(moments.append, x, *operands, start=0)
        settings = {"eps": 1e-3, "slope": 0.0, "precision": "tf32", "outputs_first": False}
        operands = (kernel, None, New((2, 50, 32), "bfloat16"), None, None, None, mean, variance)
        (new,) = run(pointwise.forward, store, *operands, None, None, channels=32, **settings)
        return run(moments.append, new, InPlace(store), None, None, None, start=32)[0]

    x, kernel = sample(0, (2, 50, 32), "bfloat16"), sample(1, (1, 32, 32), "bfloat16") / 8
    exact = np.float64(x)
    activated = np.maximum((exact - exact.mean((0, 1))) / np.sqrt(exact.var((0, 1)) + 1e-3), 0)
    expected = np.concatenate([exact, activated @ np.float64(kernel[0])], -1)
    np.testing.assert_allclose(np.float64(function(x, kernel)), expected, atol=2e-2)


def test_a_failure_is_raised():
    x = sample(0, (2, 2), "float32")
    with pytest.raises(Exception, match="A slimskip kernel failed"):
        jax.block_until_ready(run_toy(JaxRunner(), x, x, factor="text"))
