import keras
import pytest

import slimskip
from benchmarks.dense_keras import block_step
from tests.on_keras.dense_tools import ENGINES

STORE_BYTES = 16 * 32 * 32 * (24 + 16 * 12) * 4


@pytest.mark.parametrize("engine", ENGINES)
def test_no_engine_loses_the_saving(engine):
    peak = slimskip.profile(block_step("lean", engine), warmup=1).peak_bytes
    stores = 4 if keras.backend.backend() == "torch" else 8
    assert STORE_BYTES < peak < stores * STORE_BYTES
