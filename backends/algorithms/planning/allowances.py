"""The scratch memory that only a budget counts, since an op may or may not take it.

Without a budget it would only do harm: a plan keeps more if its peak cannot be lowered.
"""

from slimskip.backends.algorithms.planning.graph import Graph, losses, tracked_results


def with_allowances(graph: Graph) -> Graph:
    """Follows the layouts of the gradients through backward, for the kernels that copy them."""
    ops, sums = list(graph.ops), _sums_out_of_place(graph)
    # The values whose gradients are known to be permuted, and those whose gradients may be strided.
    permuted, strided = set[int](), tracked_results(graph) - losses(graph)
    for at, op in reversed(list(enumerate(ops))):
        gets_permuted, gets_strided = (not x.isdisjoint(op.makes) for x in (permuted, strided))
        if op.gradient_layout == "permuted":
            permuted.update(op.gradients)
        elif gets_permuted:
            permuted.update(op.shares)
        if op.gradient_layout != "contiguous" and (gets_strided or op.gradient_layout != "given"):
            strided.update(op.gradients)
        copies = max(op.dense_copies * gets_permuted, op.strided_copies * gets_strided)
        if op.allowance or copies or at in sums:
            backward = max(op.backward_scratch + op.allowance + copies, sums.get(at, 0))
            ops[at] = op._replace(scratch=op.scratch + op.allowance, backward_scratch=backward)
    return graph._replace(ops=ops)


def _sums_out_of_place(graph: Graph) -> dict[int, int]:
    """By op: the bytes in which a shared weight's gradient is added to its earlier terms.

    A term that came through a view, such as a transposition, cannot be added to in place.
    """
    if graph.defers_sums:  # which are counted anyway
        return {}
    made = {value for op in graph.ops for value in op.makes}
    sums, has_term = dict[int, int](), set[int]()
    for at, op in reversed(list(enumerate(graph.ops))):
        weights = [value for value in op.gradients if value not in made]
        sizes = [graph.sizes[value] for value in weights if value in has_term]
        if sizes and op.reads:  # an op that reads nothing only stands for a copy
            sums[at] = max(sizes)
        has_term.update(weights)
    return sums
