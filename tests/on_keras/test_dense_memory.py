import keras
import pytest

import slimskip
from benchmarks.dense_keras import block_step
from tests.support.on_keras.dense_tools import ENGINES, tensorflow_only

STORE_BYTES = 16 * 32 * 32 * (24 + 16 * 12) * 4


@pytest.mark.parametrize("engine", ENGINES)
def test_no_engine_loses_the_saving(engine):
    peak = slimskip.profile(block_step("lean", engine), warmup=1).peak_bytes
    stores = 4 if keras.backend.backend() == "torch" else 8
    assert STORE_BYTES < peak < stores * STORE_BYTES


@tensorflow_only
@pytest.mark.parametrize("engine", ["graph", "xla"])
def test_the_two_pieces_that_a_gpu_gets_keep_the_saving(engine, monkeypatch):
    monkeypatch.setattr("slimskip.backends.tensorflow.dense.choice.device_for", lambda _: "GPU:0")
    peak = slimskip.profile(block_step("lean", engine), warmup=1).peak_bytes
    assert STORE_BYTES < peak < 8 * STORE_BYTES


@tensorflow_only
def test_a_gpu_gets_at_most_twice_the_products_of_plain_code():
    from benchmarks.dense_products import product_counts

    counts = product_counts()
    assert counts["plain"] == 24 * 2 * 3
    assert counts["lean"] <= 2 * counts["plain"]


@tensorflow_only
def test_an_xla_that_undoes_the_saving_is_warned_of(monkeypatch):
    monkeypatch.setattr("tensorflow.__version__", "2.21.0")
    with pytest.warns(slimskip.SlimskipWarning, match="Use jit_compile=False"):
        block_step("lean", "xla", layers=1, batch=1)()
