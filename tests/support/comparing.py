"""The one comparison of nested results, for tensors of any framework."""

from collections.abc import Mapping

import numpy as np

from slimskip.backends.frameworks import dtype_name, framework_of


def as_array(tensor):
    if framework_of(tensor) != "torch":
        return np.asarray(tensor)
    tensor = tensor.detach().to_dense().cpu()
    return (tensor.float() if dtype_name(tensor) == "bfloat16" else tensor).numpy(force=True)


def assert_same(found, expected, tolerance=1e-9, where="the result"):
    """The same nesting, shapes, dtypes and devices, no NaN, and values within `tolerance`.

    A tolerance of None asks for the same bytes.
    """
    if isinstance(expected, Mapping):
        assert found.keys() == expected.keys(), where
        for key in expected:
            assert_same(found[key], expected[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert isinstance(found, list | tuple), where
        assert_same(dict(enumerate(found)), dict(enumerate(expected)), tolerance, where)
    elif expected is None or found is None:
        assert found is expected, where
    else:
        if framework_of(found) == framework_of(expected) == "torch":
            assert (found.device, found.layout) == (expected.device, expected.layout), where
        one, other = as_array(found), as_array(expected)
        typed = [x if hasattr(x, "dtype") else y for x, y in ((found, one), (expected, other))]
        assert (dtype_name(typed[0]), one.shape) == (dtype_name(typed[1]), other.shape), where
        if tolerance is None:
            assert (one.dtype, one.tobytes()) == (other.dtype, other.tobytes()), where
        else:
            np.testing.assert_allclose(one, other, tolerance, tolerance, False, where)
