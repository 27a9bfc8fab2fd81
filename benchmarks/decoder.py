"""The decoder beside its plain and hand-built peers."""

from benchmarks.harness import Case
from benchmarks.tables import ENGINES, ON_TENSORFLOW, Table, race

TITLE = "Attention decoder"


def torch_case(method: str, **options: object) -> Case:
    return Case("benchmarks.decoder_torch:loss", {"method": method, **options})


def in_torch() -> Table:
    cases = {"plain": torch_case("stack")}
    cases |= {method: torch_case(method) for method in ("hand-built", "lean", "fast")}
    cases["compiled hand-built"] = torch_case("hand-built", compile_step=True)
    cases["compiled lean"] = torch_case("lean", compile_step=True)
    return race(f"{TITLE}, torch", cases)


def in_keras() -> Table:
    cases = {
        name: Case("benchmarks.decoder_keras:loss", {"method": method, "xla": False})
        for name, method in {"plain": "loop", "lean": "lean"}.items()
    }
    return race(f"{TITLE}, {ENGINES['graph']}", cases, rounds=3, env=ON_TENSORFLOW)


TABLES = {"torch": in_torch, "keras-graph": in_keras}
