import keras
import pytest

import slimskip
from benchmarks.dense_keras import block_step
from tests.support.on_keras.dense_tools import ENGINES, tensorflow_only


def peak_in_stores(engine):
    """A lean step's peak over the size of the block's output."""
    peak = slimskip.profile(block_step("lean", engine), warmup=1).peak_bytes
    return peak / (16 * 32 * 32 * (24 + 16 * 12) * 4)


@pytest.mark.parametrize("engine", ENGINES)
def test_no_engine_loses_the_saving(engine):
    assert 1 < peak_in_stores(engine) < (4 if keras.backend.backend() == "torch" else 8)


@tensorflow_only
@pytest.mark.parametrize("engine", ["graph", "xla"])
def test_the_two_pieces_that_a_gpu_gets_keep_the_saving(engine, monkeypatch):
    monkeypatch.setattr("slimskip.backends.tensorflow.dense.choice.device_for", lambda _: "GPU:0")
    assert 1 < peak_in_stores(engine) < 8


@tensorflow_only
def test_an_xla_that_undoes_the_saving_is_warned_of(monkeypatch):
    monkeypatch.setattr("tensorflow.__version__", "2.21.0")
    with pytest.warns(slimskip.SlimskipWarning, match="Use jit_compile=False"):
        block_step("lean", "xla", layers=1, batch=1)()
