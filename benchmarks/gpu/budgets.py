"""Budgets against the allocator's own peak, from the first step on."""

from collections.abc import Callable

import torch
from torch import nn

import slimskip
from benchmarks.gpu import models
from benchmarks.gpu.figures import DRY_RUN, case, mebibytes, report
from benchmarks.gpu.measuring import Step, peak_bytes

SHARES = (0.7, 0.4, 0.2)
CHECKED_STEPS = 3


def shares_of_plain(name: str) -> None:
    workload = models.build(name)
    plain = peak_bytes(workload.step(workload.model))
    for share in SHARES:
        with case(f"{name}, {share:.0%} of plain's peak") as label:
            convert_and_check(label, workload.model, workload.step, int(share * plain))


def convert_and_check(
    name: str, model: nn.Module, step_of: Callable[[nn.Module], Step], budget: int
) -> nn.Module:
    """Convert under a budget, and fail the part if one of the first steps takes more.

    A budget that is refused is reported, and the least one that the error names takes its place.
    """
    try:
        return _checked(name, model, step_of, budget)
    except slimskip.BudgetError as error:
        least = error.least_bytes
    report(case=name, refused_mib=mebibytes(budget))
    return _checked(name, model, step_of, least)


def _checked(
    name: str, model: nn.Module, step_of: Callable[[nn.Module], Step], budget: int
) -> nn.Module:
    lean = slimskip.convert(model, max_bytes=budget)
    if not DRY_RUN:  # a user's first step allocates these, so this one must too
        torch._C._cuda_clearCublasWorkspaces()
    peaks = [peak_bytes(step_of(lean)) for _ in range(CHECKED_STEPS)]
    plan = slimskip.conversion.report(lean).plan
    report(
        case=name,
        budget_mib=mebibytes(budget),
        peaks_mib=[mebibytes(peak) for peak in peaks],
        expected_mib=mebibytes(plan.peak_bytes),
        recomputed=round(plan.recomputed, 2),
        slabs=[count for _, count in plan.slabs],
    )
    if max(peaks) > budget:
        report(case=name, failed=f"a step took {max(peaks)} bytes, and the budget is {budget}")
    return lean
