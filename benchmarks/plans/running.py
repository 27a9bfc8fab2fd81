"""Recording every model with one library, in a process for each framework."""

import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.plans.comparing import Records
from benchmarks.plans.libraries import ROOT

# Each has the module that lists its models, and Keras's backend.
GROUPS = {
    "torch": ("torch_models", "torch"),
    "Keras on TensorFlow": ("keras_models", "tensorflow"),
    "Keras on torch": ("keras_models", "torch"),
}
# With more threads, scratch memory depends on the machine, and the order of ops on chance.
THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS")


def record_all(library: Path, only: str) -> Records:
    records: Records = {}
    for group in GROUPS:
        while not _record_group(group, library, only, records):
            pass
    return records


def _record_group(group: str, library: Path, only: str, records: Records) -> bool:
    """Add the models that `records` lacks. False if one ended the process before the rest ran."""
    module, backend = GROUPS[group]
    environment = {
        **os.environ,
        **dict.fromkeys(THREADS, "1"),
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
        "KERAS_BACKEND": backend,
        "PYTHONHASHSEED": "0",
        "PYTHONPATH": os.pathsep.join([str(library), str(ROOT)]),
        "TF_CPP_MIN_LOG_LEVEL": "2",
        "TF_ENABLE_ONEDNN_OPTS": "1",  # on any CPU, or convolutions' scratch breaks the budgets
    }
    file = library / "records.json"
    file.write_text(json.dumps(records))
    command = [sys.executable, "-m", "benchmarks.plans.recording", module, group, only, str(file)]
    done = subprocess.run(command, cwd=library, env=environment, capture_output=True, text=True)
    count = len(records)
    records |= json.loads(file.read_text())
    if done.returncode and len(records) == count:
        last_line = done.stderr.strip().rpartition("\n")[-1]
        records[group] = {"failed": f"its models could not be loaded: {last_line}"}
        return True
    return not done.returncode
