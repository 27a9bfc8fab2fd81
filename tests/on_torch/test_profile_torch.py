"""The profiler on torch: known allocations, layers, advice, and an unchanged script."""

import gc
import json
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.harness import Case, peak_mib
from slimskip import convert, recompute
from slimskip.backends.torch import internals
from slimskip.layers.torch import DenseBlock
from slimskip.profiling import load, profile, torch_storages
from slimskip.tiling import tiled
from tests.support.process_growth import needs_glibc, peak_and_growth

MIB = 2**20
ROOT = Path(__file__).parents[2]


def known_allocations(device="cpu"):
    first = torch.ones(8 * MIB // 4, device=device)
    second = torch.ones(2, 4 * MIB // 8, dtype=torch.float64, device=device)
    del first
    return torch.ones(MIB // 4, device=device), second


def test_known_allocations():
    report = profile(known_allocations)
    assert (report.name, report.device, report.peak_bytes) == ("known_allocations", "cpu", 16 * MIB)
    assert [size // MIB for _, size in report.timeline] == [8, 16, 8, 9]
    alive = {(block.shape, block.dtype) for block in report.at_peak[0].allocations}
    assert alive == {((2 * MIB,), "float32"), ((2, MIB // 2), "float64")}


def chain():
    return nn.Sequential(
        *[nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.Tanh()) for _ in range(6)]
    )


def test_backward_is_covered_and_charged_to_its_layer():
    model, x = chain(), torch.randn(4, 8, 64, 64)
    report = profile(lambda: model(x).sum().backward())
    gradients = [block for block in report.allocations if block.op == "TanhBackward0"]
    assert [block.layer for block in gradients] == [f"{index}.1" for index in range(5, -1, -1)]
    assert {(block.phase, block.shape) for block in gradients} == {("backward", tuple(x.shape))}
    assert report.peak_bytes >= 7 * x.nbytes
    assert report.backward_spans[0][0] <= report.peak_seconds
    assert "slimskip.convert" in report.advice


@pytest.mark.slow
def test_peak_is_close_to_the_process_s_on_the_densenet_benchmark():
    case = Case("benchmarks.dense_torch:training_step", {"kind": "plain", "batch": 8, "layers": 6})
    report = profile(case.build(), warmup=1)
    assert report.peak_bytes / MIB == pytest.approx(peak_mib(case), rel=0.15)
    assert "slimskip.convert" in report.advice and "1, 3, 5" in report.advice


def test_profiling_does_not_change_how_a_lean_block_runs():
    block, x = DenseBlock(8, 8, 8), torch.randn(8, 8, 32, 32)
    original = nn.Module._call_impl
    lean = profile(lambda: block(x).sum().backward())
    assert {each.layer for each in lean.allocations} <= {"DenseBlock", "(outside any layer)"}
    assert "slimskip.convert" not in lean.advice
    assert nn.Module._call_impl is original


def test_advice_for_inference():
    model, x = chain(), torch.randn(4, 8, 64, 64)
    assert "torch.no_grad()" in profile(lambda: model(x)).advice
    advice = profile(torch.no_grad()(lambda: model(x))).advice
    assert "Intermediates are freed" in advice and "slimskip.tiled" in advice


def test_a_tiled_run_is_not_told_to_tile(tmp_path):
    model, x, kept = chain(), torch.randn(1, 8, 128, 128), []
    small = profile(lambda: kept.append(tiled(model, x, tile_size=16)))
    assert "`out=`" in small.advice
    assert "lower `tile_size`" in profile(lambda: tiled(model, x, tile_size=128)).advice
    assert "Run it in tiles" in profile(torch.no_grad()(lambda: model(x))).advice
    small.save(tmp_path / "small.json")
    assert load(tmp_path / "small.json")[0].advice == small.advice


def test_advice_for_large_logits():
    head, features = nn.Linear(16, 5000), torch.randn(8, 50, 16)
    targets = torch.zeros(400, dtype=torch.long)
    report = profile(lambda: F.cross_entropy(head(features).flatten(0, 1), targets).backward())
    assert "Logits" in report.advice and "convert" in report.advice


@pytest.mark.skipif(sys.platform != "linux", reason="asks glibc")
def test_memory_that_torch_cannot_see_is_mentioned():
    def step():
        held = np.empty(200 * MIB, np.uint8), torch.ones(10)
        time.sleep(1)
        return held

    assert any("heap grew by 200" in note for note in profile(step).blind_spots)


@needs_glibc
def test_recording_does_not_bloat_the_process():
    peak, growth = peak_and_growth(
        "import torch\n"
        "x = torch.ones(256, 2048, requires_grad=True)\n"
        "def step():\n"
        "    state = 0\n"
        "    for at in range(256):\n"
        "        state = (x[at] * state + x[-at]).tanh()\n"
        "    state.sum().backward()\n"
    )
    assert peak == pytest.approx(6 * MIB, rel=0.02) and growth < 100 * MIB


def test_work_in_another_thread_is_unknown_and_not_zero():
    worker = threading.Thread(target=known_allocations)
    report = profile(lambda: (worker.start(), worker.join()))
    assert report.peak_bytes is None and "other threads" in report.blind_spots[0]


def test_a_block_that_another_thread_frees_ends_when_its_address_is_reused():
    def step():
        for _ in range(20):
            worker = threading.Thread(target=[torch.ones(MIB // 4)].clear)
            worker.start(), worker.join()

    assert MIB <= profile(step).peak_bytes <= 10 * MIB


@pytest.mark.skipif(sys.platform != "linux", reason="sets a flag of libc10")
def test_freeing_older_tensors_is_silent_and_earns_nothing(capfd):
    older = [torch.ones(100) for _ in range(1001)]  # torch logs every thousandth
    assert profile(lambda: (older.clear(), torch.ones(10))).peak_bytes == 40
    assert capfd.readouterr().err == ""
    older += [torch.ones(100) for _ in range(1001)]
    with torch.autograd.profiler.profile(profile_memory=True):
        older.clear()
    assert "unknown size" in capfd.readouterr().err


def test_a_device_without_allocations_points_to_the_one_with_them():
    report = profile(known_allocations, device="cuda")
    assert report.peak_bytes is None and "16.0 MiB on cpu" in report.blind_spots[-1]


@pytest.fixture
def silent_accelerator(monkeypatch):
    """The meta device stands in for one whose allocator reports nothing."""
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("meta"))
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)


def test_known_allocations_on_a_device_whose_allocator_is_silent(silent_accelerator):
    report = profile(lambda: known_allocations("meta"))
    assert (report.device, report.peak_bytes) == ("meta", 16 * MIB)
    assert [size // MIB for _, size in report.timeline] == [8, 16, 8, 9]
    assert "reports nothing" in report.blind_spots[0]
    assert profile(known_allocations).peak_bytes == 16 * MIB


def test_views_writes_and_older_tensors_are_not_counted_but_growth_is():
    older = torch.ones(MIB, device="meta")

    def step():
        held = [older[::2].mul_(2), torch.empty(0, device="meta"), older.double()]
        torch.add(older, 1, out=held[1])
        worker = threading.Thread(target=held.pop)
        worker.start(), worker.join()
        held[1].resize_(3 * MIB)

    timeline = profile(step, device="meta").timeline
    assert [size / MIB for _, size in timeline] == [8, 12, 4, 16, 12, 0]


@pytest.mark.parametrize("wrap", [lambda model: model, convert], ids=["plain", "converted"])
def test_counting_storages_agrees_with_the_allocator(wrap, monkeypatch):
    model = wrap(nn.Sequential(*[nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(12)]))
    x = torch.randn(4096, 32)

    def step():
        model(x).sum().backward()
        model.zero_grad()

    def large(report):
        blocks = (each for each in report.allocations if each.nbytes == x.nbytes)
        return [(each.layer, each.op, each.phase, each.shape) for each in blocks]

    reported = profile(step, warmup=1)
    stock = torch.autograd.profiler.profile
    monkeypatch.setattr(torch.autograd.profiler, "profile", lambda **_: stock(use_kineto=True))
    assert profile(step).peak_bytes is None
    monkeypatch.setattr(torch_storages, "_REPORTING", set())
    counted = profile(step, device="cpu")
    # No mode sees a plan's checksums, or its copies of small weights.
    assert counted.peak_bytes == pytest.approx(reported.peak_bytes, abs=2**16)
    assert large(counted) == large(reported)


def test_counting_may_stop_under_a_plan_and_leaves_no_mode_behind(silent_accelerator):
    layer, x = nn.Tanh(), torch.ones(10, device="meta")

    def step():
        with recompute():
            return [layer(x) for _ in range(5)]

    assert profile(step, max_seconds=0).peak_bytes == x.nbytes
    assert internals.mode_count() == 0


def test_counting_leaves_a_compiled_model_compiled():
    runs = []

    def backend(graph, _):
        runs.append("compiled")
        return lambda *given: runs.append("ran") or graph.forward(*given)

    model, x = torch.compile(lambda x: x.sin().cos(), backend=backend), torch.ones(9, device="meta")
    assert profile(lambda: model(x), warmup=1, device="meta").peak_bytes == 2 * x.nbytes
    assert runs == ["compiled", "ran", "ran"]


def test_a_failing_step_and_another_profiler_leave_nothing_behind():
    original = nn.Module._call_impl
    with pytest.raises(RuntimeError, match="channels"):
        profile(lambda: chain()(torch.ones(1, 2, 8, 8)))
    with torch.autograd.profiler.profile(), pytest.raises(RuntimeError, match="one profiler"):
        profile(known_allocations)
    assert nn.Module._call_impl is original
    assert profile(known_allocations).peak_bytes == 16 * MIB


def test_max_seconds_stops_the_recording_and_not_the_step():
    layer, sizes = nn.Tanh(), []
    report = profile(
        lambda: [sizes.append(len(layer(torch.ones(n)))) for n in (10, 20, MIB)], max_seconds=0
    )
    assert sizes == [10, 20, MIB] and report.peak_bytes < 1000
    assert "Recording stopped" in report.blind_spots[-1]


def test_a_compiled_model_is_not_compiled_again():
    graphs = []
    model = torch.compile(chain(), backend=lambda graph, _: graphs.append(graph) or graph.forward)
    x = torch.randn(1, 8, 32, 32)
    assert profile(lambda: model(x), warmup=1).peak_bytes >= 6 * x.nbytes
    assert len(graphs) == 1


def test_an_unchanged_script_overlaid_on_an_earlier_run(tmp_path):
    profile(known_allocations).save(tmp_path / "before.json")
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, torch\n"
        "model = torch.nn.Sequential(torch.nn.Tanh())\n"
        "y = model(torch.ones(2**20))\n"
        "assert 'tensorflow' not in sys.modules and 'keras' not in sys.modules\n"
    )
    options = ["--against", tmp_path / "before.json", "-o", tmp_path / "both.json"]
    command = [sys.executable, "-m", "slimskip", "profile", *options, script]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "peak 8.0 MiB" in done.stdout and "tanh float32[1048576]" in done.stdout
    assert [run.peak_bytes for run in load(tmp_path / "both.json")] == [16 * MIB, 8 * MIB]


def test_the_photo_example(tmp_path, capsys):
    from examples import tiled_photo

    tiled_photo.main(["--width", "320", "--tile-size", "64", "--output", str(tmp_path)])
    whole, tiles = json.loads((tmp_path / "memory.json").read_text())["runs"]
    assert whole["peak_bytes"] > 5 * tiles["peak_bytes"]
    assert "The two results agree" in capsys.readouterr().out
    assert {path.name for path in tmp_path.iterdir()} >= {"memory.png", "memory.html", "edges.png"}


def test_tensors_without_storage_cost_no_references_to_none():
    """Before Python 3.12 the interpreter aborts once they run out."""
    convolution, x = nn.Conv2d(1, 1, 1, bias=False), torch.ones(1, 1, 2, 2)
    nothing = [torch.ones(0), torch.ones(2, device="meta")]

    def step():
        for _ in range(200):
            convolution(x).sum().backward()
            torch.cat([nothing[0], nothing[0]]), nothing[1].view(2)

    profile(step)
    gc.collect()
    before = sys.getrefcount(None)
    profile(step)
    gc.collect()
    assert sys.getrefcount(None) > before - 100
