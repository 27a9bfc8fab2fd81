"""The process that records one list of models. It uses only slimskip's public names."""

import hashlib
import importlib
import json
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import slimskip
from benchmarks.plans.comparing import ROUGH_PEAK, Record
from benchmarks.plans.libraries import check_imported_from

WARM_UP_STEPS = 2  # the first makes the plan, and Keras may trace again in the second


def record(lean: Any, step: Callable[[], object], traced: bool) -> Record:
    """A traced step gets no measured peak: TensorFlow orders its ops anew in each process."""
    for _ in range(WARM_UP_STEPS):
        step()
    found = {} if traced else _measure(step)
    if plan := slimskip.conversion.report(lean).plan:
        found |= {
            "expected peak": plan.peak_bytes,
            "plain peak": plan.plain_peak_bytes,
            "recomputed": round(plan.recomputed, 4),
            **{f"kept because {reason}": size for reason, size in plan.kept},
            "slabs": ", ".join(f"{count} up to {layer}" for layer, count in plan.slabs),
        }
    return found


def _measure(step: Callable[[], object]) -> Record:
    profile = slimskip.profile(step)
    if profile.framework == "tensorflow":  # its allocations differ a little in each process
        return {ROUGH_PEAK: profile.peak_bytes}
    # Plans with the same figures may still recompute other ops, or in another order.
    sizes = [allocation.nbytes for allocation in profile.allocations]
    digest = hashlib.sha256(repr(sizes).encode()).hexdigest()[:8]
    return {"measured peak": profile.peak_bytes, "allocations": f"{len(sizes)} ({digest})"}


def main(module: str, group: str, only: str, path: str) -> None:
    """`path` holds the records so far, in the folder of the library under test."""
    file = Path(path)
    records = json.loads(file.read_text())
    models = importlib.import_module(f"benchmarks.plans.{module}")
    warnings.simplefilter("ignore")
    for model, options in models.CASES:
        name = ", ".join([f"{group}: {model}", *(f"{k}={v}" for k, v in options.items())])
        if name in records or only.lower() not in name.lower():
            continue
        # This stays if the process dies, and the next process goes on after this model.
        file.write_text(json.dumps(records | {name: {"failed": "it crashed the process"}}))
        try:
            records[name] = record(*models.prepare(model, **options), "traced" in options)
            check_imported_from(file.parent)
        except Exception as error:
            records[name] = {"failed": f"{type(error).__name__}: {error}"[:300]}
        file.write_text(json.dumps(records))


if __name__ == "__main__":
    main(*sys.argv[1:])
