"""`torch.compile` on plain and converted models. It has its own tables, as it takes minutes."""

from functools import partial

from benchmarks import decoder, dense, planning
from benchmarks.harness import Case, tensor_figures
from benchmarks.tables import Table, race

BUDGET = 0.2  # `activation_memory_budget`
BUDGETS_TRIED = (0.05, 0.15, 0.3, 0.5)
CONVERTED = {
    "trunk": "Llama trunk, 8 layers of width 128, 8x512 tokens",
    "resnet18": "ResNet-18, batch 32 of 128x128",
    "vit": planning.TITLES["vit"],
    "unet": planning.TITLES["unet"],
    "llama": "Llama with `labels=`, 16,000 classes",
}


def against_plain(title: str, plain: Case, compiled: Case) -> Table:
    return race(title, {"plain": plain, "`torch.compile`": compiled}, rounds=3)


def planned(family: str) -> Table:
    cases = planning.case(family, "plain"), planning.case(family, "compile", BUDGET)
    return against_plain(planning.TITLES[family], *cases)


def converted(name: str) -> Table:
    def case(kind: str, budget: float = 1.0) -> Case:
        options = {"name": name, "kind": kind, "memory_budget": budget}
        return Case("benchmarks.compiled_models:training_step", options)

    cases = {"plain": case("plain"), "`checkpoint`": case("checkpoint"), "lean": case("lean")}
    tried = {str(budget): case("plain", budget) for budget in BUDGETS_TRIED}
    peaks, _ = tensor_figures(tried, rounds=0)
    cases["torch's budget"] = tried[min(peaks, key=peaks.__getitem__)]
    return race(f"{CONVERTED[name]}, compiled", cases, rounds=5)


def decoder_step() -> Table:
    cases = {"plain": decoder.torch_case("stack")}
    cases |= {way: decoder.torch_case(way, compile_step=True) for way in ("hand-built", "lean")}
    return race(f"{decoder.TITLE}, torch, with a compiled step", cases, rounds=3)


TABLES = {
    "dense": partial(
        against_plain,
        dense.TITLE,
        dense.densenet("plain"),
        dense.densenet("plain", memory_budget=BUDGET),
    ),
    **{family: partial(planned, family) for family in planning.TITLES},
    **{f"converted-{name}": partial(converted, name) for name in CONVERTED},
    "decoder": decoder_step,
}
