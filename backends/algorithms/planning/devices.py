"""A step that spans several devices, as one graph for each. Each has its own memory."""

from collections import Counter
from collections.abc import Hashable

from slimskip.backends.algorithms.planning.graph import Graph, Op

_SLIGHT = 1 << 20  # bytes; a device that is given less, such as a GPU's host, is not worth a plan


def graphs_by_device(graph: Graph) -> list[Graph]:
    """All keep the numbers of the ops and the values. Other devices' take no time and no memory."""
    loads = Counter[Hashable]()
    for op in graph.ops:
        loads[op.device] += sum(graph.sizes[value] for value in op.makes)
    devices = [device for device, load in loads.most_common() if load >= _SLIGHT]
    if len(devices) < 2:
        return [graph]
    places = [op.device if op.device in devices else devices[0] for op in graph.ops]
    homes: dict[int, Hashable] = {}
    for op, place in zip(graph.ops, places, strict=True):
        for value in (*op.makes, *op.reads):  # a weight lives where it is first read
            homes.setdefault(value, place)
    return [
        graph._replace(
            ops=[
                op if at == device else _elsewhere(op)
                for op, at in zip(graph.ops, places, strict=True)
            ],
            sizes=[size * (homes.get(value) == device) for value, size in enumerate(graph.sizes)],
        )
        for device in devices
    ]


def _elsewhere(op: Op) -> Op:
    """Its backward may still read this device's values, and send them gradients."""
    return Op(op.reads, (), 0, False, op.saves, op.gradients)
