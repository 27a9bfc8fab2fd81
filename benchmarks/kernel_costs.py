"""Bytes moved, FLOPs and launches of a DenseNet-121 step: computed from shapes, not measured.

The blocks and transitions at batch 64 in bfloat16, channels last, forward and backward. Each launch
is taken to move each of its operands once, as with a perfect cache within a launch and none between
launches. A framework op counts as one launch, which flatters it, but a convolution's backward and a
batch norm count as two, and the norm reads its inputs twice. FLOPs are those of convolutions.
"""

import collections
import os
from dataclasses import dataclass
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from benchmarks.kernel_plans import DENSENET_121, meta_step, planning, trunk
from slimskip.backends.kernels.runtime.launch import Array, Launch, leaves, value_of
from slimskip.backends.torch.dense import choice

# Below autograd these arrive whole, and the copies and products inside them would go uncounted.
COMPOSITES = {"contiguous", "reshape", "flatten", "to", "linear", "matmul"}
UNREAD_FIRST = {"copy_", "new_zeros", "new_ones"}
FREE = {"_unsafe_view", "promote_types"}


@dataclass
class Cost:
    launches: int = 0
    moved: int = 0
    flops: int = 0

    def add(self, launches: int, moved: int, flops: int) -> None:
        self.launches += launches
        self.moved += moved
        self.flops += flops


def bytes_moved(launch: Launch) -> int:
    """The gradient store is read and written; all else is one or the other."""
    return sum(
        leaf.size * leaf.itemsize * (2 if launch.kernel.arg_names[path[0]] == "gradient" else 1)
        for path, leaf in leaves(launch.arguments)
        if isinstance(leaf, Array)
    )


def flops(launch: Launch) -> int:
    given = dict(zip(launch.kernel.arg_names, launch.arguments, strict=True))
    if "matrix" not in given:
        return 0
    results = sum(bool(given.get(name)) for name in ("output", "gradient", "kernel_partials"))
    return 2 * value_of(given["x"].rows) * given["matrix"].pointer.size * results


class CountingOps(TorchDispatchMode):
    def __init__(self, costs: dict[str, Cost]) -> None:
        super().__init__()
        self.costs = costs

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if name in COMPOSITES:
            with self:
                return op.decompose(*args, **(kwargs or {}))
        result = op(*args, **(kwargs or {}))
        if op.is_view or "empty" in name or name in FREE:
            return result
        if name == "convolution":  # cuDNN follows its input's layout; the meta device does not
            result = result.contiguous(memory_format=torch.channels_last)
        read, written = (
            sum(each.nbytes for each in tree_leaves(group) if isinstance(each, torch.Tensor))
            for group in (args[1:] if name in UNREAD_FIRST else args, result)
        )
        launches = 1
        if "batch_norm" in name:
            launches, read = 2, 2 * read
        elif name == "convolution_backward":
            launches, read = 2, read + args[0].nbytes
        count = flop_registry.get(op.overloadpacket, lambda *_, **__: 0)
        self.costs[name].add(launches, read + written, count(*args, out_val=result))
        return result


def step_costs(kind: str, network=DENSENET_121, shape=(64, 64, 56, 56)) -> dict[str, Cost]:
    costs: dict[str, Cost] = collections.defaultdict(Cost)
    step = meta_step(trunk(kind, *network), shape, torch.bfloat16)
    with planning() as launches, CountingOps(costs):
        step()
    for launch in launches:
        costs[f"`{launch.kernel.__name__}`"].add(1, bytes_moved(launch), flops(launch))
    return costs


def costs_without_kernels(**sizes) -> tuple[Cost, Cost]:
    """Plain's and lean's, on an accelerator that has only torch's own ops."""
    with (
        mock.patch.object(choice, "on_accelerator", return_value=True),
        mock.patch.dict(os.environ, SLIMSKIP_KERNELS="off"),
    ):
        plain, lean = (total(step_costs(kind, **sizes).values()) for kind in ("plain", "lean"))
    return plain, lean


def total(costs) -> Cost:
    result = Cost()
    for cost in costs:
        result.add(cost.launches, cost.moved, cost.flops)
    return result


def main() -> None:
    print(__doc__)
    for kind in ("plain", "lean", "fast"):
        costs = step_costs(kind)
        rows = sorted(costs.items(), key=lambda item: -item[1].moved)
        small = [cost for name, cost in rows if cost.moved < 1e7 and "`" not in name]
        rows = [row for row in rows if not any(row[1] is cost for cost in small)]
        print(f"\n| {kind} | Launches | GB moved | GFLOP |\n|---|--:|--:|--:|")
        for name, cost in [*rows, ("other", total(small)), ("total", total(costs.values()))]:
            print(f"| {name} | {cost.launches} | {cost.moved / 1e9:.2f} | {cost.flops / 1e9:.0f} |")


if __name__ == "__main__":
    main()
