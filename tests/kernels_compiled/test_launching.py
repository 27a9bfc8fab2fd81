import json
import os
import subprocess
import sys

import pytest

from benchmarks import kernel_costs, mock_driver
from benchmarks.harness import ROOT
from tests.kernels_compiled import mock_launch


def python(*arguments, **environment):
    command, environment = [sys.executable, "-m", *arguments], {**os.environ, **environment}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_the_driver_gets_each_argument_and_the_callers_stream_without_torch(tmp_path):
    done = python(
        mock_launch.__name__, **mock_driver.build(tmp_path), TRITON_CACHE_DIR=str(tmp_path)
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert (found["device"], found["torch"]) == (mock_driver.DEVICE, False)
    for base, launch in zip(
        (mock_launch.BASE, 2 * mock_launch.BASE), found["launches"], strict=True
    ):
        store, output, mean, variance, _, beta = (base + 4096 * slot for slot in range(6))
        expected = [store, 48, 24, 36, mean, variance, beta, 0.25, output, 12, 24, 24, 6, 4]
        # Triton adds two scratch pointers.
        assert launch == [[1, 1, 1], mock_driver.STREAM, 1, [*expected, 0, 0]]


def test_a_step_launches_and_moves_less_than_plain_for_one_more_product():
    small = ((64, 32, (6, 4)), (64, 64, 56, 56))
    plain, lean, fast = (
        kernel_costs.total(kernel_costs.step_costs(kind, *small).values())
        for kind in ("plain", "lean", "fast")
    )
    assert fast.launches < lean.launches < plain.launches
    assert fast.moved < lean.moved < 0.6 * plain.moved
    assert fast.flops < plain.flops < lean.flops < 1.2 * plain.flops


def test_info_gives_the_path_and_its_reason():
    done = python("slimskip", "info", SLIMSKIP_KERNELS="off")
    assert done.returncode == 0, done.stderr
    for framework in ("torch", "tensorflow"):
        assert f"dense block and transition: {framework} ops: SLIMSKIP_KERNELS=off" in done.stdout
    assert "C compiler" in done.stdout
    refused = python("slimskip", "info", SLIMSKIP_KERNELS="maybe")
    assert (refused.returncode, "Received: 'maybe'" in refused.stderr) == (1, True)


@pytest.mark.parametrize("exists", [False, True])
def test_the_gpu_command_refuses_clearly(tmp_path, exists):
    path = tmp_path / "result.json"
    if exists:
        path.write_text("earlier")
    done = python("benchmarks.gpu", "--output", str(path), CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2
    assert ("must be a new one" if exists else "no CUDA GPU") in done.stderr
    assert path.read_text() == "earlier" if exists else not path.exists()
