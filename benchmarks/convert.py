"""Whole models before and after `slimskip.convert`: `python -m benchmarks.convert [NAME ...]`."""

import argparse
from typing import Any, NamedTuple

from benchmarks.harness import Case, compare, peak_mib, step_seconds

TORCH = "benchmarks.convert_torch:training_step"
KERAS = "benchmarks.convert_keras:fit_step"
IMAGES, VOLUMES = [8, 3, 224, 224], [2, 1, 96, 96, 96]


class Comparison(NamedTuple):
    title: str
    builder: str
    options: dict[str, Any]
    kinds: tuple[str, ...] = ("plain", "lean")
    backend: str = "torch"


COMPARISONS = {
    "torchvision": Comparison(
        "torchvision DenseNet-121, batch 8 of 224x224, channels-last",
        TORCH,
        {"family": "torchvision", "shape": IMAGES},
        ("plain", "memory_efficient", "lean", "fast"),
    ),
    "monai": Comparison(
        "MONAI 3-D DenseNet-121, batch 2 of 96x96x96",
        TORCH,
        {"family": "monai", "shape": VOLUMES, "channels_last": False},
    ),
    "monai_instance": Comparison(
        "The same with instance norm, on the replay path",
        TORCH,
        {"family": "monai_instance", "shape": VOLUMES, "channels_last": False},
    ),
    "vovnet": Comparison(
        "timm VoVNet-39, batch 8 of 224x224, channels-last",
        TORCH,
        {"family": "vovnet39a", "shape": IMAGES},
        ("plain", "memory_efficient", "lean"),
    ),
    "keras_torch": Comparison(
        "Keras DenseNet121 under fit on torch, batch 8 of 224x224", KERAS, {"engine": "eager"}
    ),
    "keras_graph": Comparison(
        "Keras DenseNet121 under fit as a TensorFlow graph, batch 8 of 224x224",
        KERAS,
        {"engine": "graph"},
        backend="tensorflow",
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(COMPARISONS))
    parser.add_argument("--only", choices=["memory", "time"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(COMPARISONS):
        parser.error(f"unknown names: {', '.join(sorted(unknown))}")
    for name in arguments.names or COMPARISONS:
        title, builder, options, kinds, backend = COMPARISONS[name]
        cases = {kind: Case(builder, {"kind": kind, **options}) for kind in kinds}
        shared = {"threads": arguments.threads, "env": {"KERAS_BACKEND": backend}}
        if arguments.only is None:
            compare(title, cases, rounds=arguments.rounds, **shared)
        elif arguments.only == "memory":
            for kind, case in cases.items():
                print(f"{title}, {kind}: {peak_mib(case, **shared):.0f} MiB", flush=True)
        else:
            for kind, seconds in step_seconds(cases, rounds=arguments.rounds, **shared).items():
                print(f"{title}, {kind}: {seconds * 1000:.0f} ms", flush=True)


if __name__ == "__main__":
    main()
