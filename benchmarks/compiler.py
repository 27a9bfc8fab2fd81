"""Plain and converted models under `torch.compile`."""

from functools import partial

from benchmarks import planning
from benchmarks.harness import tensor_peaks
from benchmarks.planning import compiled_case
from benchmarks.tables import Table, race

BUDGETS_TRIED = (0.05, 0.15, 0.3, 0.5)  # for `activation_memory_budget`
CONVERTED = {
    "trunk": "Llama trunk, 8 layers of width 128, 8x512 tokens",
    "resnet18": "ResNet-18, batch 32 of 128x128",
    "vit": planning.TITLES["vit"],
    "unet": planning.TITLES["unet"],
    "llama": "Llama with `labels=`, 16,000 classes",
}


def converted(name: str) -> Table:
    kinds = {"plain": "plain", "`checkpoint`": "checkpoint", "lean": "lean"}
    if name == "llama":
        kinds["`checkpoint`, chunked loss"] = "chunked"
    cases = {row: compiled_case(name, kind) for row, kind in kinds.items()}
    tried = {str(budget): compiled_case(name, "plain", budget) for budget in BUDGETS_TRIED}
    peaks = tensor_peaks(cases | tried)  # this also fills Inductor's cache for the race
    cases["torch's budget"] = tried[min(tried, key=peaks.__getitem__)]
    return race(f"{CONVERTED[name]}, compiled", cases)


TABLES = {f"converted-{name}": partial(converted, name) for name in CONVERTED}
