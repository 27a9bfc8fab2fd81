"""Whole models before and after `slimskip.convert`."""

from functools import partial

from benchmarks.harness import Case
from benchmarks.tables import ENGINES, Table, backend_for, race

IMAGES = {"shape": [8, 3, 224, 224]}
VOLUMES = {"shape": [2, 1, 96, 96, 96], "channels_last": False}
TORCHVISION = "torchvision's DenseNet-121, batch 8 of 224x224"
MONAI = "MONAI's 3-D DenseNet-121, batch 2 of 96x96x96"
PAIR = {"plain": "plain", "lean": "lean"}
WITH_PEER = {"plain": "plain", "`memory_efficient`": "memory_efficient", "lean": "lean"}
WITH_FAST = WITH_PEER | {"fast": "fast"}


def in_torch(
    title: str, family: str, batch: dict, kinds: dict[str, str], threads: int = 2, rounds: int = 3
) -> Table:
    cases = {
        name: Case(
            "benchmarks.convert_torch:training_step", {"kind": kind, "family": family, **batch}
        )
        for name, kind in kinds.items()
    }
    return race(title + ", two threads" * (threads == 2), cases, rounds=rounds, threads=threads)


def in_keras(engine: str) -> Table:
    cases = {
        kind: Case("benchmarks.convert_keras:fit_step", {"kind": kind, "engine": engine})
        for kind in PAIR
    }
    title = f"Keras's DenseNet121 under `fit` on {ENGINES[engine]}, batch 8 of 224x224, two threads"
    return race(title, cases, rounds=3, threads=2, env=backend_for(engine))


TABLES = {
    "torchvision": partial(in_torch, TORCHVISION, "torchvision", IMAGES, WITH_FAST, 1, 7),
    "torchvision-threads": partial(in_torch, TORCHVISION, "torchvision", IMAGES, WITH_FAST, 2, 7),
    "monai": partial(in_torch, MONAI, "monai", VOLUMES, PAIR),
    "monai-instance": partial(in_torch, f"{MONAI}, instance norm", "monai_instance", VOLUMES, PAIR),
    "vovnet": partial(
        in_torch, "timm's VoVNet-39, batch 8 of 224x224", "vovnet39a", IMAGES, WITH_PEER
    ),
    "keras-graph": partial(in_keras, "graph"),
    "keras-torch": partial(in_keras, "torch"),
}
