import pytest
import torch.distributed as dist

from tests.support.on_torch.dense_tools import PATHS


@pytest.fixture(params=PATHS)
def every_path(request):
    """Each set of the dense layers' primitives that needs no kernels."""
    with PATHS[request.param]():
        yield


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture
def name(request):
    """Of a model in `every_layer`. After a colon comes the path that its dense layers take."""
    name, _, path = request.param.partition(":")
    with PATHS[path or "small"]():
        yield name
