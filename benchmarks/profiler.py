"""The profiler's peak beside the process's own high-water mark, on the dense benchmark's cases."""

from benchmarks.harness import Case, few_at_once, profiled_and_process_mib
from benchmarks.tables import ENGINES, ON_TENSORFLOW, Table, mebibytes

TORCH, KERAS = "benchmarks.dense_torch:training_step", "benchmarks.dense_keras:block_step"


def accuracy() -> Table:
    jobs = {}
    for kind in ("plain", "lean"):
        jobs[f"{kind}, torch"] = Case(TORCH, {"kind": kind}), {}
        in_keras = Case(KERAS, {"kind": kind, "engine": "graph"})
        jobs[f"{kind}, {ENGINES['graph']}"] = in_keras, ON_TENSORFLOW
    peaks = few_at_once(lambda job: profiled_and_process_mib(*job), jobs)
    rows = [
        [name, mebibytes(ours), mebibytes(process), f"{ours / process - 1:+.1%}"]
        for name, (ours, process) in peaks.items()
    ]
    columns = ["", "Profiler MiB", "Process MiB", "Difference"]
    return Table("The dense benchmarks' peaks", columns, rows)


TABLES = {"accuracy": accuracy}
