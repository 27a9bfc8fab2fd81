"""How a part hands its figures to the command. A figure with the key "failed" fails the part."""

import contextlib
import json
import os
import traceback
from collections.abc import Iterator
from pathlib import Path

DRY_RUN = bool(os.environ.get("GPU_DRY_RUN"))
FILE_VARIABLE = "GPU_FIGURES"


def report(**figure: object) -> None:
    with Path(os.environ[FILE_VARIABLE]).open("a") as file:
        file.write(json.dumps(figure) + "\n")


@contextlib.contextmanager
def case(name: str) -> Iterator[str]:
    """An error in the block is reported, and the part goes on to its next case."""
    try:
        yield name
    except Exception as error:
        summary = f"{type(error).__name__}: {error}"[:300]
        report(case=name, failed=summary, traceback=traceback.format_exc())


def mebibytes(count: int) -> float:
    return round(count / 2**20, 1)
