"""One piece of advice, chosen by what fills the peak."""

import re
from collections import Counter
from collections.abc import Sequence

from slimskip.backends.sizes import format_bytes
from slimskip.profiling.records import XLA_OP, Allocation

_CONCAT = re.compile(r"(cat|concat|concatenate|concatv2)(_\d+)?", re.IGNORECASE)
_CONVOLUTION = re.compile(r"conv(\dd|olution|_transpose)", re.IGNORECASE)
_SOFTMAX = re.compile(r"softmax|cross_?entropy", re.IGNORECASE)
_SMALLEST_VOCABULARY = 1000


def advise(
    everything: Sequence[Allocation], alive: Sequence[Allocation], *, kept_graph: bool, tiled: bool
) -> str:
    """`alive` are those of `everything` that make up the peak."""
    peak = _total(alive)
    if not peak:
        return (
            "Check that the step runs the model itself, in a way that is seen, and profile again."
        )
    training = any(block.phase == "backward" for block in everything)
    convolves = any(map(_from_convolution, everything))
    largest = max(alive, key=lambda block: block.nbytes)
    large = [block for block in alive if block.nbytes * 10 >= largest.nbytes]

    if _total([block for block in alive if block.op == XLA_OP]) > peak / 2:
        return (
            "Most of the peak is XLA's arena. Profile with `jit_compile=False` to see its layers."
        )

    logits = _logits(everything, alive)
    if training and _total(logits) >= 0.4 * peak:
        return (
            f"Logits and their softmax hold {_total(logits) / peak:.0%} of the peak. Use the "
            "decoder's loss, `decoder(tokens, state, context, targets=targets)`, which never "
            "holds them whole."
        )

    copies = [block for block in alive if _CONCAT.fullmatch(block.op) and block.phase == "forward"]
    if training and convolves and len(copies) >= 3 and _total(copies) >= 0.1 * peak:
        return (
            f"Concatenated copies hold {_total(copies) / peak:.0%} of the peak, and what is "
            f"computed from them holds more. Convert these blocks with `slimskip.convert(model)`, "
            f"or build them with `SkipConcat`: {_blocks(copies)}."
        )

    if not training and tiled:
        results = _total([block for block in alive if block.end is None])
        if results > peak / 2:
            return (
                f"The step runs in tiles, and results hold {results / peak:.0%} of the peak. "
                "Reduce them with `per_tile=`, or send them to a file with `out=`."
            )
        return "The step runs in tiles. For a lower peak, lower `tile_size` or `max_bytes`."

    if not training and kept_graph and len(large) > 4:
        return (
            f"No backward pass ran, yet autograd kept {len(large)} large tensors for one. "
            "For inference, run the model under `torch.no_grad()`."
        )

    if not training and convolves:
        finding = (
            f"Intermediates are freed: the peak is mostly {len(large)} large "
            f"tensor{'s' if len(large) > 1 else ''}, which grow with the image."
            if len(large) <= 4
            else f"{len(large)} large tensors are alive at once, and all grow with the image."
        )
        return f"{finding} Run it in tiles: `slimskip.tiled(model, x, tile_size=256)`."

    forward = [block for block in alive if block.phase == "forward" and block.layer[:1] != "("]
    # A kernel's scratch differs from one CPU to the next, so it has a say only when it is large.
    scratch = _total([b for b in alive if b.shape is None and b.phase == "backward"])
    most = _total(forward) > max((peak - scratch) / 2, scratch)
    if training and len({block.layer for block in forward}) > 3 and most:
        return (
            f"Results of the forward pass hold {_total(forward) / peak:.0%} of the peak, across "
            "many layers. `slimskip.convert(model)` recomputes them instead of keeping them."
        )

    return (
        "No pattern that slimskip removes stands out. Start with the largest block: "
        f"{format_bytes(largest.nbytes)}, {largest.describe()}, in {largest.layer}."
    )


def _from_convolution(block: Allocation) -> bool:
    """A graph names a fused convolution after its last op, and a 1x1 one may be a product."""
    spatial = len(block.shape or ()) >= 4
    fused = spatial and ("conv" in block.layer.lower() or block.op in ("BiasAdd", "Relu"))
    return fused or bool(_CONVOLUTION.search(block.op))


def _total(blocks: Sequence[Allocation]) -> int:
    return sum(block.nbytes for block in blocks)


def _logits(everything: Sequence[Allocation], alive: Sequence[Allocation]) -> list[Allocation]:
    """The live tensors as wide as a large softmax. Attention's are square, and do not count."""
    widths = {
        width
        for block in everything
        if block.shape and _SOFTMAX.search(block.op) and len(block.shape) in (2, 3)
        for width in block.shape[1:]
        if width >= _SMALLEST_VOCABULARY and block.shape.count(width) == 1
    }
    return [block for block in alive if block.shape and widths.intersection(block.shape[1:])]


def _blocks(copies: Sequence[Allocation]) -> str:
    """Name the blocks that made `copies`, largest first."""
    sizes: Counter[str] = Counter()
    repeats = Counter(block.layer for block in copies)
    for block in copies:
        name = block.layer
        if repeats[name] == 1:
            # One copy a layer: the block is the layer's parent, or in a flat graph its prefix.
            flat = re.fullmatch(r"(.+)_block\d+_concat(_\d+)?", name)
            name = flat[1] if flat else re.sub(r"[./][^./]*$", "", name)
        sizes[name] += block.nbytes
    names = [name for name in sizes if not any(other.startswith(f"{name}.") for other in sizes)]
    names.sort(key=lambda name: -sizes[name])
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
