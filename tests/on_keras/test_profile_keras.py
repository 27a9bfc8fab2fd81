"""The profiler on Keras models, on whichever backend is set."""

import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops

from slimskip.conversion import convert
from slimskip.layers.keras import DenseBlock, SkipSum
from slimskip.profiling import load, profile
from tests.support.process_growth import needs_glibc, peak_and_growth

MIB = 2**20
ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
needs_tensorflow = pytest.mark.skipif(not ON_TENSORFLOW, reason="needs TensorFlow")
SHAPE = (32, 32, 32, 16)


def known_allocations():
    first = ops.ones((8, MIB // 4))
    second = ops.ones((4, MIB // 4))
    del first
    return ops.ones((MIB // 4,)), second


def dense_step(**options):
    x = image = keras.Input(SHAPE[1:])
    for index in range(6):
        y = layers.Conv2D(8, 1, name=f"conv{index}")(layers.ReLU()(x))
        x = layers.Concatenate(name=f"stage_block{index}_concat")([x, layers.Activation("tanh")(y)])
    model = keras.Model(image, layers.GlobalAveragePooling2D()(x), name="net")
    model.compile("sgd", "mse", **options)
    return lambda: model.train_on_batch(np.ones(SHAPE, "float32"), np.ones((32, 64), "float32"))


def test_known_allocations():
    report = profile(known_allocations)
    assert (report.framework, report.device) == (keras.backend.backend(), "cpu")
    assert report.peak_bytes == pytest.approx(12 * MIB, rel=0.001)
    assert report.timeline[-1][1] == pytest.approx(5 * MIB, rel=0.001)
    largest = report.at_peak[0].allocations[0]
    assert (largest.shape, largest.dtype) == ((8, MIB // 4), "float32")


def test_small_tensors_are_counted():
    """oneDNN takes those under 256 KiB from an allocator of their own."""
    size = 2**14
    report = profile(lambda: [ops.ones((size // 4,)) * factor for factor in range(2, 12)])
    assert 10 * size <= report.peak_bytes < 13 * size


@needs_tensorflow
def test_tensors_outlive_a_profile_and_other_threads_go_on():
    def churn(kept):
        for factor in range(300):
            kept[factor % len(kept)] = ops.ones((100,)) * factor
        return float(kept[-1][0])

    with ThreadPoolExecutor(1) as pool:
        ours, theirs = [None] * 50, [None] * 50
        running = pool.map(lambda _: churn(theirs), range(6))
        for _ in range(3):
            profile(lambda: churn(ours))
        assert [*running, churn(ours)] == [299] * 7


@pytest.mark.parametrize("eager", [True, False] if ON_TENSORFLOW else [True])
def test_both_passes_are_charged_to_layers(eager):
    original = keras.Layer.__call__
    report = profile(dense_step(run_eagerly=eager, jit_compile=False), warmup=1)
    for phase in ("forward", "backward"):
        layers_of = (block.layer for block in report.allocations if block.phase == phase)
        charged = {layer.replace("_1", "") for layer in layers_of}  # older graphs add that
        assert {f"net/conv{index}" for index in range(6)} <= charged
    assert not any("XLA" in note for note in report.blind_spots)
    assert keras.Layer.__call__ is original
    if eager:
        assert "slimskip.convert" in report.advice and "net/stage." in report.advice


@pytest.mark.parametrize("warmup", [0, 1])
@pytest.mark.parametrize("eager", [True, False] if ON_TENSORFLOW else [True])
def test_an_optimizer_that_fills_the_peak_is_named(eager, warmup):
    original = keras.optimizers.Optimizer.apply
    model = keras.Sequential([keras.Input((512,)), *(layers.Dense(512) for _ in range(4))])
    model.compile("adam", "mse", run_eagerly=eager, jit_compile=False)
    x = np.ones((4, 512), "float32")
    report = profile(lambda: model.train_on_batch(x, x), warmup=warmup)
    assert "optimizer's state" in report.advice
    assert "(optimizer)" in {block.layer for block in report.allocations}
    assert keras.optimizers.Optimizer.apply is original


def test_advice_for_inference():
    model = keras.Sequential([keras.Input(SHAPE[1:]), *(layers.Conv2D(16, 3) for _ in range(3))])
    report = profile(lambda: model.predict_on_batch(np.ones(SHAPE, "float32")), warmup=1)
    assert "slimskip.tiled" in report.advice


@needs_tensorflow
def test_the_xla_arena_is_counted_and_said_to_be_opaque():
    report = profile(dense_step(jit_compile=True), warmup=1)
    assert report.peak_bytes > 4 * np.prod(SHAPE) * 2
    assert any("arena" in note for note in report.blind_spots)
    assert "jit_compile=False" in report.advice


@needs_tensorflow
def test_an_allocator_without_records_gives_no_false_zero(monkeypatch):
    from slimskip.profiling import tensorflow_internals

    monkeypatch.setattr(tensorflow_internals, "reporting", lambda: contextlib.nullcontext(False))
    report = profile(known_allocations)
    assert report.peak_bytes is None
    assert "TF_CPU_ALLOCATOR_USE_BFC=true" in report.blind_spots[0]


@needs_tensorflow
def test_an_unchanged_script_with_the_documented_allocator_flag(tmp_path, monkeypatch):
    monkeypatch.setenv("TF_CPU_ALLOCATOR_USE_BFC", "true")
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, keras, tensorflow as tf\n"
        "tf.config.threading.set_inter_op_parallelism_threads(1)  # only before TensorFlow starts\n"
        "y = keras.layers.Activation('tanh', name='last')(keras.ops.ones((4, 2**18)))\n"
        "assert 'torch' not in sys.modules\n"
    )
    command = [sys.executable, "-m", "slimskip", "profile", "-o", tmp_path / "run.json", script]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (report,) = load(tmp_path / "run.json")
    assert report.peak_bytes == pytest.approx(8 * MIB, rel=0.001)
    assert "last" in [usage.layer for usage in report.at_peak]


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("kind", ["DenseBlock", "SkipSum", "converted"])
def test_a_lean_layers_backward_pass_is_charged_to_it(kind, eager):
    def unit():
        return keras.Sequential(
            [layers.Conv2D(16, 3, padding="same", activation="tanh") for _ in range(3)]
        )

    builders = {
        "DenseBlock": lambda: DenseBlock(6, 8),
        "SkipSum": lambda: SkipSum([unit(), unit()]),
    }
    middle = [builders[kind]()] if kind in builders else [unit(), unit(), unit()]
    model = keras.Sequential([keras.Input(SHAPE[1:]), *middle, layers.GlobalAveragePooling2D()])
    model = convert(model) if kind == "converted" else model
    model.compile("sgd", "mse", run_eagerly=eager, jit_compile=False)
    x, y = np.ones(SHAPE, "float32"), np.ones((SHAPE[0], 1), "float32")
    report = profile(lambda: model.train_on_batch(x, y), warmup=1)
    unowned = sum(usage.nbytes for usage in report.at_peak if usage.layer.startswith("("))
    assert unowned <= x.nbytes + 0.25 * report.peak_bytes
    assert kind != "converted" or "already runs under a plan" in report.advice


@needs_tensorflow
@needs_glibc
def test_recording_does_not_bloat_the_process():
    """With oneDNN, TensorFlow pools its memory and would hide the fault."""
    peak, growth = peak_and_growth(
        "import tensorflow as tf\n"
        "x = tf.ones((512, 1024))\n"
        "def step():\n"
        "    for _ in range(200):\n"
        "        tf.negative(x)\n",
        TF_ENABLE_ONEDNN_OPTS="0",
    )
    assert peak == 2 * MIB and growth < 50 * MIB
