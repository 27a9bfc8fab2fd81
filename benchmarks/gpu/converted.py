"""A converted model beside plain code, and beside `checkpoint` on each block."""

import slimskip
from benchmarks.gpu import models
from benchmarks.gpu.budgets import convert_and_check
from benchmarks.gpu.figures import case, mebibytes, report
from benchmarks.gpu.measuring import measure


def beside_peers(name: str) -> None:
    workload = models.build(name)
    with case(f"{name}, plain") as label:
        measure(label, workload.step(workload.model))
    for mode in ("lean", "fast"):
        with case(f"{name}, {mode}") as label:
            lean = slimskip.convert(workload.model, mode)
            measure(label, workload.step(lean))
            plan = slimskip.conversion.report(lean).plan
            report(
                case=f"{label}, plan",
                expected_mib=mebibytes(plan.peak_bytes),
                expected_plain_mib=mebibytes(plan.plain_peak_bytes),
                recomputed=round(plan.recomputed, 2),
                kept_mib={reason: mebibytes(size) for reason, size in plan.kept},
            )
    checkpointed = models.build(name, checkpointed=True)
    peak = measure(f"{name}, checkpoint", checkpointed.step(checkpointed.model))
    with case(f"{name}, at checkpoint's peak") as label:
        lean = convert_and_check(label, workload.model, workload.step, peak)
        measure(label, workload.step(lean))
