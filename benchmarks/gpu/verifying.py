"""`verify` must pass a converted model, and must catch a model whose gradients are wrong."""

import copy

import torch

import slimskip
from benchmarks.gpu import models
from benchmarks.gpu.figures import case, mebibytes, report
from benchmarks.gpu.measuring import DEVICE
from slimskip.conversion.verification import Verification

EXAMPLES = 2  # of each batch, since `verify` may repeat the step in float64


def verify_models(*names: str) -> None:
    for name in names:
        workload = models.build(name)
        model, batch = workload.model, {key: x[:EXAMPLES] for key, x in workload.batch.items()}
        for precision in ("float32", "bfloat16 autocast"):
            with (
                case(f"{name}, {precision}") as label,
                torch.autocast(DEVICE, torch.bfloat16, enabled=precision != "float32"),
            ):
                _expect("ok", label, slimskip.verify(model, slimskip.convert(model), batch))
        with case(f"{name}, with a gradient doubled") as label:
            faulty = copy.deepcopy(model)
            next(faulty.parameters()).register_hook(lambda gradient: 2 * gradient)
            _expect("different", label, slimskip.verify(model, faulty, batch, rounds=1))


def _expect(wanted: str, name: str, result: Verification) -> None:
    verdict = "ok" if result.ok else "inconclusive" if result.inconclusive else "different"
    report(
        case=name,
        verdict=verdict,
        gradient_difference=float(f"{result.gradients.largest:.2e}"),
        peaks_mib=[mebibytes(cost.peak_bytes) for cost in (result.plain, result.lean)],
    )
    if verdict != wanted:
        report(case=name, failed=f"the verdict should be {wanted!r}", verification=str(result))
