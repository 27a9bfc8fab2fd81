"""What a user's process on a CPU grows by, with the allocator as it ships."""

from functools import partial

from benchmarks import decoder, dense, planning, slabs
from benchmarks.harness import Case
from benchmarks.tables import ENGINES, ON_TENSORFLOW, Table, race_of_processes

KINDS = {"plain": "plain", "stock remedy": "checkpoint", "slimskip": "lean"}


def planned(family: str) -> Table:
    cases = {name: planning.case(family, kind) for name, kind in KINDS.items()}
    return race_of_processes(planning.TITLES[family], cases)


def densenet() -> Table:
    cases = {name: dense.densenet(kind) for name, kind in KINDS.items()}
    return race_of_processes(dense.TITLE, cases)


def in_slabs() -> Table:
    title, *_, budget = slabs.FAMILIES["basic"]
    cases = {
        name: Case("benchmarks.slabs:training_step", {"family": "basic", "kind": kind})
        for name, kind in (KINDS | {"slimskip": "slabs"}).items()
    }
    return race_of_processes(f"{title}, budget {budget} MiB", cases)


def attention_decoder() -> Table:
    methods = {"plain": "stack", "stock remedy": "hand-built", "slimskip": "lean"}
    cases = {name: decoder.torch_case(method) for name, method in methods.items()}
    return race_of_processes(decoder.TITLE, cases)


def in_keras(onednn: bool) -> Table:
    kinds = KINDS | {"stock remedy": "remat"}
    cases = {name: planning.keras_case("unet", kind) for name, kind in kinds.items()}
    library = "with oneDNN" if onednn else "without oneDNN"
    title = f"{planning.KERAS_TITLES['unet']}, {ENGINES['graph']} {library}"
    environment = ON_TENSORFLOW | {"TF_ENABLE_ONEDNN_OPTS": str(int(onednn))}
    return race_of_processes(title, cases, env=environment)


TABLES = {
    "vit": partial(planned, "vit"),
    "resnet": partial(planned, "resnet"),
    "dense": densenet,
    "slabs": in_slabs,
    "decoder": attention_decoder,
    "keras-unet": partial(in_keras, onednn=True),
    "keras-unet-no-onednn": partial(in_keras, onednn=False),
}
