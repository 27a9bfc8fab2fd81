"""Under `torch.compile`: a plain model, one with `checkpoint` on each block, and a lean one."""

import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import nn

import slimskip
from benchmarks.compiling import let_checkpoints_compile
from benchmarks.gpu import models
from benchmarks.gpu.budgets import convert_and_check
from benchmarks.gpu.figures import DRY_RUN, case
from benchmarks.gpu.measuring import Step, measure, peak_bytes

KINDS = ("plain", "checkpoint", "lean")


def compile_model(model: nn.Module) -> nn.Module:
    if DRY_RUN:
        return torch.compile(model, backend="aot_eager")
    # Kernels that were tuned while `fill_cache` shared the card must not be the ones timed.
    return torch.compile(model, options={"autotune_local_cache": False})


def peers(name: str) -> None:
    for kind in KINDS:
        with case(f"{name}, {kind}, compiled") as label:
            measure(label, _compiled_step(name, kind))


def budget(name: str) -> None:
    """Half of plain code's peak, which the first step must keep to although it compiles."""
    workload = models.build(name)
    half = peak_bytes(workload.step(workload.model)) // 2
    step_of = functools.cache(lambda lean: workload.step(compile_model(lean)))
    with case(f"{name}, half of plain's peak, compiled") as label:
        convert_and_check(label, workload.model, step_of, half)


def fill_cache(*names: str) -> None:
    """Compile all models at once, since one after another they would not fit in a piece."""
    jobs = [(name, kind) for name in names for kind in KINDS]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1 if DRY_RUN else len(jobs), context) as pool:
        futures = {job: pool.submit(_run_once, *job) for job in jobs}
        for (name, kind), future in futures.items():
            with case(f"{name}, {kind}, compiling"):
                future.result()


def _run_once(name: str, kind: str) -> None:
    _compiled_step(name, kind)()
    torch.cuda.empty_cache()  # the process stays until the others have finished


def _compiled_step(name: str, kind: str) -> Step:
    torch.compiler.reset()
    let_checkpoints_compile()
    workload = models.build(name, checkpointed=kind == "checkpoint")
    model = slimskip.convert(workload.model) if kind == "lean" else workload.model
    return workload.step(compile_model(model))
