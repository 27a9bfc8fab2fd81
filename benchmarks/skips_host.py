"""The ten-node skip graph on an input so small that only the host's work counts, as on a fast GPU.

Run `python -m benchmarks.skips_host`.
"""

from functools import partial

from benchmarks.harness import step_seconds
from benchmarks.skips import in_torch


def host_seconds(pool: str = "average", rounds: int = 41) -> dict[str, float]:
    """The median seconds of a training step. Average pools are folded, and max pools replayed."""
    graph = partial(in_torch, "graph", pool=pool, batch=2, side=4)
    return step_seconds({"plain": graph(way="loop"), "lean": graph(way="lean")}, rounds=rounds)


if __name__ == "__main__":
    for pool in ("average", "max"):
        plain, lean = host_seconds(pool).values()
        print(f"{pool} pooling: plain {plain * 1e3:.1f} ms, lean {lean * 1e3:.1f} ms", end=", ")
        print(f"{lean / plain:.2f}x")
