"""Unchanged torch models under a plan, beside `checkpoint` and the compiler's memory budget."""

import time
from functools import partial

from benchmarks.harness import Case, peak_mib, step_samples
from benchmarks.tables import Table, race

TITLES = {
    "resnet": "ResNet-50, batch 8 of 224x224",
    "esrgan": "An ESRGAN trunk of 6 blocks, batch 2 of 48x48",
    "unet": "U-Net++ on ResNet-34, batch 4 of 192x192",
    "vit": "ViT-tiny, batch 16 of 224x224",
    "skips": "The gated skip graph as a plain loop",
}


def case(family: str, kind: str, budget: float | None = None) -> Case:
    options = {"family": family, "kind": kind, "budget": budget}
    return Case("benchmarks.planning_torch:training_step", options)


def modes(family: str) -> Table:
    peer = case(family, "checkpoint")
    cases = {
        "plain": case(family, "plain"),
        "`checkpoint`": peer,
        "`torch.compile`, budget 0.2": case(family, "compile", 0.2),
        "lean": case(family, "lean"),
        "fast": case(family, "fast"),
        "budget of `checkpoint`'s peak": case(family, "lean", peak_mib(peer) * 2**20),
    }
    return race(TITLES[family], cases, rounds=7)


def budgets() -> Table:
    cases = {"plain": case("resnet", "plain"), "`checkpoint`": case("resnet", "checkpoint")}
    for size in (600, 450, 350, 280, 240, 215):
        cases[f"budget {size}"] = case("resnet", "lean", size * 2**20)
    return race(f"{TITLES['resnet']}, under budgets in MiB", cases, rounds=7)


def host() -> Table:
    sizes = {"batch": 2, "steps": 100, "classes": 10, "width": 8, "positions": 4}
    cases = {
        name: Case("benchmarks.decoder_torch:loss", {"method": method, **sizes})
        for name, method in {"plain": "stack", "lean": "lean"}.items()
    }
    plain, lean = (sum(each) / len(each) for each in step_samples(cases, rounds=41).values())
    rows = [
        [
            "A tiny `Decoder` of 100 steps",
            f"{plain * 1e3:.0f}",
            f"{lean * 1e3:.0f}",
            f"{lean / plain:.1f}",
        ]
    ]
    return Table("Where only the host counts", ["", "Plain ms", "Lean ms", "Ratio"], rows)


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


TABLES = {
    **{family: partial(modes, family) for family in TITLES},
    "budgets": budgets,
    "host": host,
    "time": planning_time,
}
