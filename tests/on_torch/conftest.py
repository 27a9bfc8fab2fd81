import pytest

from tests.support.on_torch.dense_tools import PATHS


@pytest.fixture(params=PATHS)
def every_path(request):
    """Each set of the dense layers' primitives that needs no kernels."""
    with PATHS[request.param]():
        yield
