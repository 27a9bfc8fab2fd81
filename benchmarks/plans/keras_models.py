"""The Keras models whose plans are recorded, on each backend. A new one is a line in `CASES`."""

from collections.abc import Callable
from typing import Any

import keras

import slimskip
from tests.support.on_keras import families

BATCH = 32
# Each has a family's name, and the arguments of `prepare`.
CASES: list[tuple[str, dict[str, Any]]] = [
    ("U-Net", {"mode": "lean"}),
    ("U-Net", {"mode": "fast"}),
    ("U-Net", {"max_bytes": "2.5MiB"}),
    ("ResNet50", {"mode": "lean"}),
    ("EfficientNetB0", {"mode": "lean"}),
    ("transformer", {"mode": "lean"}),
]
if keras.backend.backend() == "tensorflow":
    # Traced steps have a planner of their own.
    CASES += [
        ("U-Net", {"mode": "lean", "traced": True}),
        ("U-Net", {"max_bytes": "2.5MiB", "traced": True}),
        ("transformer", {"mode": "lean", "traced": True}),
    ]


def prepare(
    name: str, *, traced: bool = False, **goal: Any
) -> tuple[keras.Model, Callable[[], object]]:
    """The converted model, and its training step."""
    keras.backend.clear_session()  # layers are numbered anew, whichever models came before
    keras.utils.set_random_seed(0)
    model = families.FAMILIES[name]()
    batch = families.batch_for(model, BATCH)
    lean = slimskip.convert(model, **goal)
    lean.compile("sgd", "mse", run_eagerly=not traced, jit_compile=False)
    return lean, lambda: lean.train_on_batch(*batch)
