"""Unchanged models under a plan, beside `checkpoint` and `keras.remat`."""

import time
from functools import partial

from benchmarks.harness import Case, first_seconds, step_samples, tensor_peaks
from benchmarks.tables import COMPILED_PEER, ENGINES, ON_TENSORFLOW, Table, backend_for, race

TITLES = {
    "resnet": "ResNet-50, batch 8 of 224x224",
    "esrgan": "ESRGAN trunk of 6 blocks, batch 2 of 48x48",
    "unet": "U-Net++ on ResNet-34, batch 4 of 192x192",
    "vit": "ViT-tiny, batch 16 of 224x224",
    "skips": "Gated skip graph as a plain loop",
}
TINY = {"tiny-llama": "A Llama of 16 layers", "tiny-resnet": "16 ResNet bottlenecks"}
KERAS_TITLES = {
    "unet": "U-Net, 128x128",
    "resnet": "ResNet50, 224x224",
    "inception": "InceptionV3, 224x224",
    "efficientnet": "EfficientNetB0, 224x224",
    "densenet": "DenseNet121, 224x224",
}


def case(family: str, kind: str, budget: float | None = None) -> Case:
    options = {"family": family, "kind": kind, "budget": budget}
    return Case("benchmarks.planning_torch:training_step", options)


def compiled_case(name: str, kind: str, memory_budget: float = 1.0) -> Case:
    """Tables that share such a case compile it only once, thanks to Inductor's cache on disk."""
    options = {"name": name, "kind": kind, "memory_budget": memory_budget}
    return Case("benchmarks.compiled_models:training_step", options)


def modes(family: str) -> Table:
    peer = case(family, "checkpoint")
    cases = {
        "plain": case(family, "plain"),
        "`checkpoint`": peer,
        "lean": case(family, "lean"),
        "fast": case(family, "fast"),
    }
    cases["same budget"] = case(family, "lean", tensor_peaks({"peer": peer})["peer"] * 2**20)
    if family != "skips":  # `skips.torch` has this rival
        cases[COMPILED_PEER] = compiled_case(family, "checkpoint")
    if family == "esrgan":  # where it has beaten `mode="fast"`
        cases["compiled, torch's budget 0.2"] = compiled_case(family, "plain", 0.2)
    return race(TITLES[family], cases)


def budgets() -> Table:
    cases = {"plain": case("resnet", "plain"), "`checkpoint`": case("resnet", "checkpoint")}
    for size in (800, 550, 400, 280, 215):
        cases[f"budget {size}"] = case("resnet", "lean", size * 2**20)
    return race(f"{TITLES['resnet']}, under budgets in MiB", cases, rounds=3)


def host() -> Table:
    rows = []
    for family, title in TINY.items():
        cases = {kind: case(family, kind) for kind in ("plain", "checkpoint", "lean")}
        rows.append([title, *_mean_milliseconds(cases)])
    sizes = {"batch": 2, "steps": 100, "classes": 10, "width": 8, "positions": 4}
    cases = {
        name: Case("benchmarks.decoder_torch:loss", {"method": method, **sizes})
        for name, method in {"plain": "stack", "lean": "lean"}.items()
    }
    plain, lean = _mean_milliseconds(cases)
    rows.append(["A `Decoder` of 100 steps", plain, "", lean])
    columns = ["", "Plain", "`checkpoint`", "lean"]
    return Table("Milliseconds for a step on tiny tensors", columns, rows)


def _mean_milliseconds(cases: dict[str, Case]) -> list[str]:
    """A median would leave out the steps in which Python collects its garbage."""
    samples = step_samples(cases, rounds=41).values()
    return [f"{1e3 * sum(each) / len(each):.1f}" for each in samples]


def planning_time() -> Table:
    from benchmarks.planning_torch import recorded_loop
    from slimskip.backends.algorithms.planning.search import Goal, make_plan

    rows = []
    for graph in map(recorded_loop, (2_000, 20_000)):
        seconds, goal = [], Goal()
        for _ in range(2):
            start = time.perf_counter()
            plan = make_plan(graph, goal)
            seconds.append(f"{time.perf_counter() - start:.1f}")
            goal = Goal(max_bytes=2 * plan.peak)
        rows.append([f"{len(graph.ops):,}", *seconds])
    return Table(
        "Seconds to plan a decoder's loop", ["Ops", "Lean", "Twice lean's peak as a budget"], rows
    )


def keras_case(family: str, kind: str, engine: str = "graph") -> Case:
    options = {"family": family, "kind": kind, "engine": engine}
    return Case("benchmarks.planning_keras:training_step", options)


def in_keras(family: str, engine: str) -> Table:
    kinds = {"plain": "plain", "`keras.remat`": "remat", "lean": "lean"}
    cases = {name: keras_case(family, kind, engine) for name, kind in kinds.items()}
    if (family, engine) == ("unet", "graph"):
        cases["compiled `keras.remat`"] = keras_case(family, "remat", "xla")
    title = f"{KERAS_TITLES[family]}, {ENGINES[engine]}"
    return race(title, cases, rounds=5 if family == "unet" else 3, env=backend_for(engine))


def first_keras_steps() -> Table:
    rows = []
    for family in ("unet", "densenet"):
        cases = (keras_case(family, kind) for kind in ("plain", "lean"))
        plain, lean = (first_seconds(case, ON_TENSORFLOW) for case in cases)
        rows.append([KERAS_TITLES[family], f"{plain:.1f}", f"{lean:.1f}", f"{lean / plain:.1f}"])
    return Table("Seconds for the first step, as a graph", ["", "Plain", "Lean", "Ratio"], rows)


TABLES = {
    **{family: partial(modes, family) for family in TITLES},
    "budgets": budgets,
    "host": host,
    "time": planning_time,
    "keras-unet": partial(in_keras, "unet", "graph"),
    "keras-unet-xla": partial(in_keras, "unet", "xla"),
    "keras-resnet": partial(in_keras, "resnet", "graph"),
    "keras-resnet-torch": partial(in_keras, "resnet", "torch"),
    "keras-inception": partial(in_keras, "inception", "graph"),
    "keras-efficientnet": partial(in_keras, "efficientnet", "graph"),
    "keras-first": first_keras_steps,
}
