"""The largest batch, sequence and volume that train under a cap on memory."""

import math
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import slimskip
from benchmarks import convert, rows, slabs
from benchmarks.harness import MOST_PROCESSES
from benchmarks.tables import Table
from benchmarks.training import step_of

CAP = 384 * 2**20
# A model, its inputs, and a function that gives its loss.
Training = tuple[Any, Any, Callable[[], Any]]


def _batch(kind: str, size: int) -> Training:
    model, images = convert.build("torchvision", kind, size)
    return model, images, lambda: model(images).square().mean()


def _sequence(kind: str, size: int) -> Training:
    import torch

    model, tokens = rows.llama(kind, width=512), torch.randint(rows.CLASSES, (1, size))
    return model, tokens, lambda: rows.next_token_loss(model, tokens, kind == "chunked")


def _volume(kind: str, size: int) -> Training:
    model, x = slabs.build("basic", (size,) * 3, kind)
    if kind == "budget":
        model = slimskip.convert(model, max_bytes=CAP - _lasting_bytes(model, x))
    elif kind == "refused":
        model = slimskip.convert(model, max_bytes=1)
    return model, x, lambda: model(x).square().mean()


class Question(NamedTuple):
    """Sizes are multiples of `unit`, and memory grows with their `power`."""

    build: Callable[[str, int], Training]
    kinds: tuple[str, str, str]
    unit: int
    first: int
    power: int = 1


# The slowest search comes first, so that the others run beside it.
QUESTIONS = {
    "Side of BasicUNet's cube": Question(_volume, ("plain", "checkpoint", "budget"), 8, 48, 3),
    "Tokens of a Llama of width 512": Question(_sequence, ("plain", "chunked", "lean"), 256, 768),
    "Batch of DenseNet-121, 224x224": Question(_batch, ("plain", "checkpoint", "lean"), 1, 2),
}


def largest(need: Callable[[int], float], cap: float, unit: int, first: int, power: int = 1) -> int:
    """A size that was seen to fit, while the next one was seen not to. It is 0 if none fits.

    Tries are slow, so the next is where a line through the last two meets the cap.
    """
    fits, fails, size = 0, math.inf, first
    before = 0, 0.0
    while fails - fits > unit:
        needed = need(size)
        fits, fails = (size, fails) if needed <= cap else (fits, size)
        slope = (needed - before[1]) / (size**power - before[0])
        before = size**power, needed
        reach = max(0, before[0] + (cap - needed) / slope) if slope > 0 else 0
        guess = min(reach, 3 * before[0]) ** (1 / power) // unit * unit
        size = int(max(fits + unit, min(guess, fails - unit)))
    return fits


def _lasting_bytes(model: Any, inputs: Any) -> int:
    return sum(each.nbytes for each in (*model.parameters(), *model.buffers(), inputs))


def _need(question: Question, kind: str, size: int) -> int:
    """The model is new each time, since it is a first step that has to fit."""
    model, inputs, loss = question.build(kind, size)
    try:
        peak = slimskip.profile(step_of(model, loss)).peak_bytes
    except slimskip.BudgetError as error:
        peak = error.least_bytes
    return peak + _lasting_bytes(model, inputs)


def _answer(question: Question, kind: str) -> str:
    import torch

    torch.set_num_threads(1)
    # A step in slabs takes minutes, but a refusal names the least budget in seconds.
    searched = "refused" if kind == "budget" else kind
    found = largest(partial(_need, question, searched), CAP, *question[2:])
    while kind == "budget" and _need(question, kind, found) > CAP:
        found -= question.unit
    return f"{found:,}"


def under_a_cap() -> Table:
    """A peak needs no idle machine, so a few searches run at once."""
    with ProcessPoolExecutor(MOST_PROCESSES, multiprocessing.get_context("spawn")) as pool:
        answers = {
            name: [pool.submit(_answer, question, kind) for kind in question.kinds]
            for name, question in QUESTIONS.items()
        }
        found = [[name, *(each.result() for each in row)] for name, row in answers.items()]
    title = f"The largest that trains in {CAP >> 20} MiB"
    return Table(title, ["", "Plain", "Peer", "`convert`"], found)


TABLES = {"largest": under_a_cap}
