"""Dense blocks beside their peers: `python -m benchmarks.dense [table ...]`."""

import argparse

from benchmarks.harness import Case, compare


def densenet(kind: str, **options: object) -> Case:
    return Case("benchmarks.dense_torch:training_step", {"kind": kind, **options})


def torch_table() -> None:
    cases = {
        "plain, channels-last": densenet("plain"),
        "plain, channels-first": densenet("plain", channels_last=False),
        "torchvision `memory_efficient`": densenet("memory_efficient"),
        "`checkpoint` round each layer": densenet("checkpoint"),
        "lean": densenet("lean"),
        "fast": densenet("fast"),
        "lean, channels-first": densenet("lean", channels_last=False),
    }
    compare("DenseNet-BC-100, batch 32 of 32x32, torch", cases, rounds=5)


def threads_table() -> None:
    cases = {kind: densenet(kind) for kind in ("plain", "lean", "fast")}
    compare("DenseNet-BC-100, two threads", cases, rounds=5, threads=2)


def small_table() -> None:
    cases = {kind: densenet(kind, batch=2, size=8) for kind in ("plain", "lean", "fast")}
    compare("DenseNet-BC-100, batch 2 of 8x8", cases, rounds=31)


def depth_table() -> None:
    block = "benchmarks.dense_torch:block_step"
    cases = {f"lean, {n} layers": Case(block, {"kind": "lean", "layers": n}) for n in (16, 160)}
    compare("One block, whose output takes 13.5 and 121.5 MiB", cases, rounds=1)


def compiled_table() -> None:
    cases = {
        "plain": densenet("plain"),
        "`torch.compile`": densenet("plain", compiled=True),
        "`torch.compile`, budget 0.2": densenet("plain", compiled=True, memory_budget=0.2),
        "lean": densenet("lean"),
        "lean under `torch.compile`": densenet("lean", compiled=True),
    }
    compare("DenseNet-BC-100 under the compiler", cases)


def keras_table(engine: str) -> None:
    cases = {
        kind: Case("benchmarks.dense_keras:block_step", {"kind": kind, "engine": engine})
        for kind in ("plain", "remat", "lean", "fast")
    }
    backend = "torch" if engine == "torch" else "tensorflow"
    compare(
        f"One Keras block of 16 layers, {engine}", cases, rounds=5, env={"KERAS_BACKEND": backend}
    )


TABLES = {
    "torch": torch_table,
    "keras-eager": lambda: keras_table("eager"),
    "keras-graph": lambda: keras_table("graph"),
    "keras-xla": lambda: keras_table("xla"),
    "keras-torch": lambda: keras_table("torch"),
    "threads": threads_table,
    "small": small_table,
    "depth": depth_table,
    "compiled": compiled_table,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}; all by default")
    names = parser.parse_args().tables or list(TABLES)
    if unknown := set(names) - set(TABLES):
        parser.error(f"unknown table: {', '.join(sorted(unknown))}")
    for name in names:
        TABLES[name]()


if __name__ == "__main__":
    main()
