"""One piece of advice, chosen by what fills the peak."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.algorithms.rows.choice import LEAST_BYTES
from slimskip.backends.sizes import format_bytes
from slimskip.conversion.shortfalls import LEAST_SAVING
from slimskip.profiling.records import OPTIMIZER, REPLAYED, XLA_OP, Allocation
from slimskip.profiling.subject import Subject

_CONCAT = re.compile(r"(cat|concat|concatenate|concatv2)(_\d+)?", re.IGNORECASE)
_CONVOLUTION = re.compile(r"conv(\dd|olution|_transpose)", re.IGNORECASE)
_PRODUCT = re.compile(r"linear|matmul|mm$|einsum|biasadd", re.IGNORECASE)
_SOFTMAX = re.compile(r"softmax|cross_?entropy|logsumexp", re.IGNORECASE)
# The outermost ops of torch that make logits, or treat each of their rows on its own.
_ROW_WISE = re.compile(
    r"_?(linear|matmul|b?mm|addmm|einsum|(log_)?softmax|cross_entropy_loss|nll_loss\w*|kl_div"
    r"|logsumexp|to(_copy)?|contiguous|clone|reshape|flatten|stack|cat|index|zeros|empty"
    r"|add|sub|mul|div|neg|exp|log|tanh|pow|square|clamp|clip|where|masked_fill)"
)
_SMALLEST_VOCABULARY = 1000


@dataclass
class Case:
    """`alive` are those of `everything` that make up the peak."""

    everything: Sequence[Allocation]
    alive: Sequence[Allocation]
    framework: str
    kept_graph: bool
    tiled: bool
    subject: Subject

    def share(self, blocks: Sequence[Allocation]) -> float:
        return _total(blocks) / _total(self.alive)


def advise(case: Case) -> str:
    if not _total(case.alive):
        return (
            "Check that the step runs the model itself, in a way that is seen, and profile again."
        )
    if case.share([block for block in case.alive if block.op == XLA_OP]) > 0.5:
        return (
            "Most of the peak is XLA's arena. Profile with `jit_compile=False` to see its layers."
        )
    is_training = any(block.phase == "backward" for block in case.everything)
    if not case.subject.chunks_loss and (share := case.share(logits := _logits(case))) >= 0.4:
        finding = f"Logits and their softmax hold {share:.0%} of the peak."
        return f"{finding} {_for_logits(case, logits, is_training)}"
    if advice := _for_training(case) if is_training else _for_inference(case):
        return advice
    largest = max(case.alive, key=lambda block: block.nbytes)
    return (
        "No pattern that slimskip removes stands out. Start with the largest block: "
        f"{format_bytes(largest.nbytes)}, {largest.describe()}, in {largest.layer}."
    )


def _for_logits(case: Case, logits: Sequence[Allocation], is_training: bool) -> str:
    by_hand = (
        "the last layer in `LinearCrossEntropy(head)`, which finds the loss and the predictions "
        "without ever holding them whole."
    )
    if case.framework != "torch" and is_training and not case.subject.goal:
        return (
            "If the model is compiled with the sparse cross-entropy, `slimskip.convert(model)` "
            f"makes a few of their rows at a time in `fit`. In a loop of your own, wrap {by_hand}"
        )
    largest = max(block.nbytes for block in logits)
    if case.framework != "torch" or not is_training or largest < LEAST_BYTES:
        return f"Wrap {by_hand}"
    made = (b.op for b in case.everything if b.phase == "forward" and b.nbytes == largest)
    if other := next((op for op in made if not _ROW_WISE.fullmatch(op)), None):
        return (
            f"They cannot be made a few rows at a time, because `{other}` needs them whole. Apply "
            "it before the head or after the loss, and use `slimskip.convert(model)`."
        )
    if case.subject.goal is None:
        return f"{_way_to_convert(case)} makes a few of their rows at a time."
    if case.subject.goal.bitwise:
        return "Without `bitwise=True` they are made a few rows at a time. Only rounding changes."
    if case.subject.goal.max_bytes is not None:
        return "Under a smaller `max_bytes` they are made a few rows at a time."
    return f"The step needs them whole, or its head is not converted. Wrap {by_hand}"


def _way_to_convert(case: Case) -> str:
    if case.subject.is_one_model:
        return "`slimskip.convert(model)`"
    return (
        "`slimskip.convert(model)` on each model, or in torch `with slimskip.recompute():` round "
        "the forward pass,"
    )


def _for_training(case: Case) -> str | None:
    # A gradient may be freed within the step. The optimizer's own blocks then tell its shape.
    shapes = {block.shape for block in case.everything if block.layer == OPTIMIZER} - {None}
    lasting = [
        b
        for b in case.alive
        if b.end is None or b.layer == OPTIMIZER or (b.phase == "backward" and b.shape in shapes)
    ]
    if (share := case.share(lasting)) >= 0.5:
        return (
            f"Weights, their gradients and the optimizer's state hold {share:.0%} of the peak, and "
            "recomputing cannot shrink those. Freeze layers, or use an optimizer with less state, "
            "such as SGD or Adafactor."
        )
    if case.subject.goal or any(REPLAYED in block.op for block in case.everything):
        return _under_a_plan(case.subject.goal or Goal())
    forward = [b for b in case.alive if b.phase == "forward" and b.layer[:1] != "("]
    if not (finding := _concatenations(case, forward) or _activations(case, forward)):
        return None
    advice = f"{finding} {_way_to_convert(case)} recomputes them instead of keeping them."
    if (peaks := case.subject.planned_peaks()) is None:
        return advice
    lean, plain = peaks
    if lean > (1 - LEAST_SAVING) * plain:
        return None
    return f"{advice} Expect a peak of about {format_bytes(lean)} in the model's own passes."


def _under_a_plan(goal: Goal) -> str:
    if goal.mode == "fast":
        return 'The step runs under a plan. With `mode="lean"` it recomputes more, and takes less.'
    return (
        "The step already runs under a plan. For a lower peak, use a smaller batch, or set "
        "`max_bytes` below this peak. If no plan fits, the error names the least budget that does."
    )


def _concatenations(case: Case, forward: Sequence[Allocation]) -> str | None:
    copies = [block for block in forward if _CONCAT.fullmatch(block.op)]
    if (
        len(copies) < 3
        or case.share(copies) < 0.1
        or not any(map(_from_convolution, case.everything))
    ):
        return None
    return (
        f"Concatenated copies hold {case.share(copies):.0%} of the peak, and what is computed from "
        f"them holds more. They are in: {_blocks(copies)}."
    )


def _activations(case: Case, forward: Sequence[Allocation]) -> str | None:
    # A kernel's scratch differs from one CPU to the next, so it has a say only when it is large.
    scratch = case.share([b for b in case.alive if b.shape is None and b.phase == "backward"])
    if len(forward) <= 3 or case.share(forward) <= max((1 - scratch) / 2, scratch):
        return None
    return f"Results of the forward pass hold {case.share(forward):.0%} of the peak."


def _for_inference(case: Case) -> str | None:
    if case.tiled:
        if (share := case.share([block for block in case.alive if block.end is None])) > 0.5:
            return (
                f"The step runs in tiles, and results hold {share:.0%} of the peak. "
                "Reduce them with `per_tile=`, or send them to a file with `out=`."
            )
        return "The step runs in tiles. For a lower peak, lower `tile_size` or `max_bytes`."
    largest = max(block.nbytes for block in case.alive)
    large = sum(block.nbytes * 10 >= largest for block in case.alive)
    if case.kept_graph and large > 4:
        return (
            f"No backward pass ran, yet autograd kept {large} large tensors for one. "
            "For inference, run the model under `torch.no_grad()`."
        )
    if not any(map(_from_convolution, case.everything)):
        return None
    finding = f"{large} large tensors are alive at once, and all grow with the image."
    if large <= 4:
        tensors = f"{large} large tensors, which grow" if large > 1 else "one tensor, which grows"
        finding = f"Intermediates are freed: the peak is mostly {tensors} with the image."
    if (tiles := case.subject.tiles(sum(block.nbytes for block in case.alive))) is None:
        return (
            f"{finding} If each result depends on nearby pixels only, "
            "`slimskip.tiled(model, x, tile_size=256)` runs it in tiles."
        )
    if tiles.size is None:
        return f"{finding} Use a smaller batch. Exact tiles would not help: {tiles.obstacle}."
    return f"{finding} Run it in tiles: `slimskip.tiled(model, x, tile_size={tiles.size})`."


def _logits(case: Case) -> list[Allocation]:
    """The live blocks that are as large as a wide softmax, or as the last product if that is wide.

    Attention's scores are square, and do not count.
    """
    shaped = [b for b in case.everything if b.phase == "forward" and len(b.shape or ()) in (2, 3)]
    products = [block for block in shaped if _PRODUCT.search(block.op)]
    counts = {
        math.prod(shape)
        for block in (*products[-1:], *(each for each in shaped if _SOFTMAX.search(each.op)))
        if (shape := block.shape or ())
        if any(width >= _SMALLEST_VOCABULARY and shape.count(width) == 1 for width in shape[1:])
    }
    sizes = {count * itemsize for count in counts for itemsize in (2, 4, 8)}
    return [
        b for b in case.alive if (math.prod(b.shape) in counts if b.shape else b.nbytes in sizes)
    ]


def _from_convolution(block: Allocation) -> bool:
    """A graph names a fused convolution after its last op, and a 1x1 one may be a product."""
    spatial = len(block.shape or ()) >= 4
    fused = spatial and ("conv" in block.layer.lower() or block.op in ("BiasAdd", "Relu"))
    return fused or bool(_CONVOLUTION.search(block.op))


def _total(blocks: Sequence[Allocation]) -> int:
    return sum(block.nbytes for block in blocks)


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
