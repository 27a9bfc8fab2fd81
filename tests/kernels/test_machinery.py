import sys
import types
import warnings

import pytest
import torch

from slimskip import SlimskipWarning
from slimskip.backends.kernels.runtime import selection
from slimskip.backends.torch.kernel_runner import Family, TorchRunner
from tests.support.kernel_tools import guarded, watched
from tests.support.toy_kernels import run_toy

RUNNER = TorchRunner(torch.device("cpu"))


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setenv("SLIMSKIP_KERNELS", "on")
    monkeypatch.setattr(selection, "_verdicts", {})
    monkeypatch.setattr(selection, "_warned", set())
    yield
    selection._import_triton.cache_clear()


def toy_family(factor=2.0, calls=None):
    def trial(runner, sample):
        total, source = sample((3, 5)), sample((3, 5))
        if runner is None:
            return [total + 2 * source]
        if calls is not None:
            calls.append(torch.is_autocast_enabled("cpu"))
        return run_toy(runner, total, source, factor)[:1]

    return Family(trial)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_interpreter_rounds_as_a_gpu_does(dtype):
    torch.manual_seed(0)
    before, source = torch.randn(3, 1030).to(dtype), torch.randn(1030, 3).to(dtype).t()
    total, check = guarded(before)
    with watched() as seen:
        _, sums = run_toy(RUNNER, total, source)
    check()
    exact = before.float() + 2 * source.float()
    assert torch.equal(total, exact.to(dtype))
    torch.testing.assert_close(sums, exact.sum(1), atol=1e-4, rtol=1e-5)
    assert [(each.read, each.written) for each in seen] == [(2 * total.nbytes, total.nbytes + 12)]


def test_the_watcher_and_the_guard_bands_catch_an_overrun():
    (total, check), (source, _) = guarded(torch.ones(2, 5)), guarded(torch.ones(2, 5))
    with watched(), pytest.raises(Exception, match="reads outside its arrays"):
        run_toy(RUNNER, total, source, overrun=1)
    total, check = guarded(torch.ones(2, 5, dtype=torch.int32))
    run_toy(RUNNER, total, torch.ones(2, 8)[:, :5], overrun=1)
    with pytest.raises(AssertionError):
        check()


def test_the_watcher_catches_a_race():
    with watched(), pytest.raises(AssertionError, match="race"):
        run_toy(RUNNER, torch.ones(5).expand(2, 5), torch.ones(2, 5))


def test_a_tensor_on_another_device_is_refused():
    with pytest.raises(ValueError, match="Received: a tensor on meta"):
        run_toy(RUNNER, torch.ones(2, 5), torch.ones(2, 5, device="meta"))


def test_the_check_runs_once_per_dtype_and_leaves_no_trace():
    calls, state = [], torch.get_rng_state()
    family = toy_family(calls=calls)
    with torch.autocast("cpu"):
        for dtype in (torch.float32, torch.bfloat16) * 2:
            assert family.runner(torch.ones(1, dtype=dtype))
    assert calls == [False, False]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("factor", "reason"), [(2.2, "differ"), (float("nan"), "differ"), ("two", "raised")]
)
def test_a_failed_check_warns_once(factor, reason):
    family = toy_family(factor)
    with pytest.warns(SlimskipWarning, match=reason) as caught:
        assert [family.runner(torch.ones(1)) for _ in range(3)] == [None] * 3
    assert len(caught) == 1


@pytest.mark.parametrize("value", ["off", "auto", ""])
def test_cpu_tensors_use_kernels_only_when_forced(monkeypatch, value):
    monkeypatch.setenv("SLIMSKIP_KERNELS", value)
    assert toy_family().runner(torch.ones(1)) is None


def test_tensors_without_kernels_pass_quietly():
    with warnings.catch_warnings(action="error"):
        assert toy_family().runner(torch.ones(1, dtype=torch.float64)) is None
        assert toy_family().runner(torch.ones(1, device="meta")) is None
        with torch._subclasses.FakeTensorMode():
            assert toy_family().runner(torch.ones(1)) is None


def test_forcing_without_the_interpreter_warns(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.warns(SlimskipWarning, match="TRITON_INTERPRET=1"):
        assert toy_family().runner(torch.ones(1)) is None


def test_cuda_tensors_use_kernels_by_default_but_never_the_interpreter(monkeypatch):
    monkeypatch.delenv("SLIMSKIP_KERNELS")
    assert "CPU tensors only" in selection.find_obstacle("cuda", "float16").reason
    monkeypatch.delenv("TRITON_INTERPRET")
    assert selection.find_obstacle("cuda", "float16") is None
    assert "opt-in" in selection.find_obstacle("cuda", "float16", opt_in=True).reason


def test_an_unknown_setting_is_refused(monkeypatch):
    monkeypatch.setenv("SLIMSKIP_KERNELS", "yes")
    with pytest.raises(ValueError, match="Received: 'yes'"):
        toy_family().runner(torch.ones(1))


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setenv("CC", "no-such-compiler")
    obstacle = selection.check_once("key", "float32", lambda _: 1 / 0)
    assert "C compiler" in obstacle.reason


def test_triton_is_not_imported_after_a_tensorflow_that_it_crashes(monkeypatch):
    monkeypatch.delitem(sys.modules, "triton")
    monkeypatch.setitem(sys.modules, "tensorflow", types.SimpleNamespace(__version__="2.20.0"))
    selection._import_triton.cache_clear()
    assert "can crash" in selection.find_obstacle("cpu", "float32").reason
    assert "triton" not in sys.modules
