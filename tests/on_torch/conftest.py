import contextlib

import pytest

from tests.on_torch.dense_tools import as_if_large


@pytest.fixture(params=["small", "tiled"])
def either_path(request):
    """On a CPU, the dense layers have one set of primitives for small inputs and one for large."""
    with as_if_large() if request.param == "tiled" else contextlib.nullcontext():
        yield
