"""True float64 in Keras. On torch it otherwise rounds the inputs of its own ops to float32."""

import contextlib
from unittest import mock

import keras


@contextlib.contextmanager
def unrounded():
    if not hasattr(keras.config, "x64_mode"):  # older versions have no switch for it
        from keras.src.backend.common.dtypes import BIT64_TO_BIT32_DTYPE

        with mock.patch.dict(BIT64_TO_BIT32_DTYPE, float64="float64"):
            yield
        return
    before = keras.config.x64_mode()
    keras.config.set_x64_mode("explicit_x64")
    yield
    keras.config.set_x64_mode(before)


@contextlib.contextmanager
def float64_by_default():
    floatx, policy = keras.config.floatx(), keras.config.dtype_policy()
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    with unrounded():
        yield
    keras.config.set_floatx(floatx)
    keras.config.set_dtype_policy(policy)
