"""`torch.compile` on the plain models. It has tables of its own, since compiling takes minutes."""

from functools import partial

from benchmarks import decoder, dense, planning
from benchmarks.harness import Case
from benchmarks.tables import Table, race

BUDGET = 0.2  # `activation_memory_budget`


def against_plain(title: str, plain: Case, compiled: Case) -> Table:
    return race(title, {"plain": plain, "`torch.compile`": compiled}, rounds=3)


def planned(family: str) -> Table:
    cases = planning.case(family, "plain"), planning.case(family, "compile", BUDGET)
    return against_plain(planning.TITLES[family], *cases)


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
    "decoder": decoder_step,
}
