"""Ctrl-C at any line of a step arrives, leaves nothing behind, and the next step is right."""

import contextlib
import gc
import linecache
import random
import signal
import sys
import threading
from inspect import CO_GENERATOR
from pathlib import Path

import pytest
import torch
from torch import nn

import slimskip
from slimskip.backends.interrupts import Undoing
from slimskip.backends.torch import internals
from tests.support.comparing import assert_same
from tests.support.on_torch import every_layer
from tests.support.on_torch.rows_tools import LanguageModel, always_cut, tokens

pytestmark = pytest.mark.filterwarnings("ignore:Recomputing saves less")
OURS = str(Path(slimskip.__file__).resolve().parents[1])


def is_ours(code):
    is_of_modes = code.co_filename.endswith(("_python_dispatch.py", "weakref.py", "_weakrefset.py"))
    place = code.co_filename.removeprefix(OURS)
    return is_of_modes or place.startswith(("/slimskip", "/backends", "/layers"))


def interrupted(step, at=None):
    """How often `step` runs each line. Ctrl-C strikes `at` a line and a count of its runs."""
    counts = {}

    def trace(frame, event, _):
        if not is_ours(frame.f_code):
            return None
        # torch's guards are left by C++, and Python looks for no signal on the way there.
        if "with internals." in linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0):
            return trace
        # Closing a generator counts as a call too, but Python looks for no signal there.
        if event == "line" or (event == "call" and not frame.f_code.co_flags & CO_GENERATOR):
            line = frame.f_code.co_filename, frame.f_lineno, event
            counts[line] = counts.get(line, 0) + 1
            if (line, counts[line]) == at:
                signal.raise_signal(signal.SIGINT)
        return trace

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.disable()  # so that the same lines run each time
    sys.settrace(trace)
    try:
        step()
    finally:
        sys.settrace(None)
        gc.enable()
        assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    return counts


def global_state():
    modes = internals.mode_count(), internals.mode_flags(), internals.saved_tensor_hooks(True)
    switches = torch.backends.mkldnn.enabled, torch.is_inference_mode_enabled()
    return modes, switches, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")


class InABlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = every_layer.Residual(0.25)

    def forward(self, x):
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), slimskip.recompute():
            return torch.native_dropout(self.body(x), 0.5, True)[0].sin()


def build(name):
    return InABlock().double() if name == "recompute" else every_layer.build(name)


@pytest.mark.parametrize("name", [*every_layer.NAMES, "recompute"], indirect=True)
def test_an_interrupt_at_seeded_lines(name):
    assert_survives_interrupts(build(name), every_layer.features(), points=30)


def assert_survives_interrupts(model, x, points):
    def step():
        torch.manual_seed(1)
        loss = model(x).square().sum()
        return torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)

    expected, before, rng = step(), global_state(), random.Random(0)
    counts = interrupted(step)
    # The lines that enter and leave are few, and matter most.
    edges = [x for x in counts if x[0].endswith(("interrupts.py", "watcher.py", "tape.py"))]
    for lines in (edges, list(counts)):
        for line in rng.sample(lines, min(points, len(lines))):
            at, is_reached = (line, rng.randint(1, counts[line])), True
            with contextlib.suppress(KeyboardInterrupt):
                is_reached = interrupted(step, at).get(line, 0) >= at[1]
                assert not is_reached, f"swallowed at {at}"
            assert global_state() == before, at
            assert_same(step(), expected, None, str(at))


def test_an_interrupt_of_a_step_with_deferred_logits(monkeypatch):
    def finish(_, logits):
        loss = nn.functional.cross_entropy(logits.mT, tokens(1))
        return loss + logits.logsumexp(-1) + logits[:, :2].tanh().flip(1).sum()

    monkeypatch.setattr("slimskip.backends.algorithms.planning.fit.SAVING", 0)  # to go on cutting
    lean = slimskip.convert(LanguageModel(finish).double())
    with always_cut():
        assert_survives_interrupts(lean, tokens(), points=60)


def test_an_interrupt_of_a_step_in_slabs():
    torch.manual_seed(0)
    layers = [m for _ in range(2) for m in (nn.Conv3d(4, 4, 3, padding=1), nn.Tanh())]
    model = nn.Sequential(nn.Conv3d(1, 4, 1), *layers, nn.Conv3d(4, 1, 1))
    x = torch.randn(1, 1, 96, 16, 16)
    with pytest.raises(slimskip.BudgetError) as refusal:
        slimskip.convert(model, max_bytes=1)(x)
    lean = slimskip.convert(model, max_bytes=refusal.value.least_bytes * 5 // 4)
    assert_survives_interrupts(lean, x, points=8)
    assert slimskip.conversion.report(lean).plan.slabs


def test_a_change_is_undone_wherever_it_is_interrupted():
    state = []

    def change():
        with Undoing(state.clear):
            state.append(1)

    counts = interrupted(change)
    assert len(counts) > 10
    for line in counts:
        with pytest.raises(KeyboardInterrupt):
            interrupted(change, (line, 1))
        assert not state, line


def test_threads_that_overlap_leave_no_flag_on():
    has_begun, may_end, before = threading.Event(), threading.Event(), global_state()

    def record():
        with slimskip.recompute():
            has_begun.set()
            may_end.wait()

    with slimskip.recompute():
        (thread := threading.Thread(target=record)).start()
        has_begun.wait()
    may_end.set()
    thread.join()
    assert global_state() == before


def test_recompute_works_in_an_exit_stack_and_inside_itself():
    block, x = slimskip.recompute(), torch.randn(9, requires_grad=True)
    with contextlib.ExitStack() as stack:
        stack.enter_context(block)
        with block:
            assert hasattr(block, "__exit__")
        assert internals.mode_count() == 1
        loss = x.sin().sin().sum()
    assert internals.mode_count() == 0
    assert_same(torch.autograd.grad(loss, x)[0], x.sin().cos() * x.cos(), 1e-6)
