import gc
import os
import zlib
from collections import defaultdict

import pytest
from hypothesis import HealthCheck, Phase, settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# On some CPUs bitsandbytes, which PEFT imports, would fetch a kernel from the Hub and run it.
os.environ.setdefault("HF_HUB_OFFLINE", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    phases=[Phase.explicit, Phase.generate],  # shrinking a failure can take minutes
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, metavar="N", help="run only N tests of each file")


def pytest_collection_modifyitems(config, items):
    """The quick tier: a fixed sample of each file, with one case of each chosen function."""
    if not (count := config.getoption("sample")):
        return
    files = defaultdict(dict)
    for item in sorted(filter(can_be_quick, items), key=lambda item: rank(item.name)):
        files[item.path].setdefault(item.originalname, item)
    chosen = {each[name] for each in files.values() for name in sorted(each, key=rank)[:count]}
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]


def can_be_quick(item):
    is_skipped = any(mark.args[0] for mark in item.iter_markers("skipif"))
    return not is_skipped and not item.get_closest_marker("slow")


def rank(name):
    return zlib.crc32(name.encode())


@pytest.fixture(autouse=True, scope="module")
def without_scanning_old_objects():
    """The frameworks bring millions of objects, which every full collection would walk."""
    gc.collect()
    gc.freeze()
