"""Running a program on one chunk of rows after another, forward and backward.

A pass may end in a cross-entropy. Its kernel turns a chunk of logits into their gradient in place.
If each row's share of the loss is known, the backward pass alone then finds the loss as well, with
no more products than plain code has.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from slimskip.backends.algorithms.planning.graph import prices
from slimskip.backends.algorithms.rows.program import RowProgram
from slimskip.backends.protocols.loss import RowOps
from slimskip.backends.protocols.types import Tensor


class RowPass(NamedTuple):
    """With `smoothing`, its results are the cross-entropies of the program's rows.

    Its tensors are the program's inputs in order, and then any targets. A negative one is padding.
    """

    program: RowProgram
    smoothing: float | None = None

    @property
    def copies(self) -> int:
        """The most tensors of the widest size that a chunk holds at once."""
        widest = self.program.wide_bytes // self.program.count
        made = sum(line.row_bytes for line in self.program.lines) / widest
        if self.smoothing is not None and self.program.lines[-1].flops and made < 1.5:
            return 1
        return min(round(made), self.program.copies + 2) + 2

    @property
    def rows(self) -> int:
        return self.program.chunk_rows(self.copies)

    @property
    def scratch(self) -> int:
        return self.copies * self.program.wide_bytes // self.program.count * self.rows

    @property
    def time(self) -> int:
        """Of the forward pass, in the planner's units."""
        program, lines = self.program, self.program.lines
        moved = 2 * program.count * sum(line.row_bytes for line in lines)
        work = program.count * sum(line.flops for line in lines)
        return work + prices(program.on_cpu).of(moved, program.count // self.rows * len(lines))


def forward(ops: RowOps, job: RowPass, tensors: Sequence[Tensor]) -> Tensor:
    """A matrix with the program's rows, or each row's loss."""
    result = None
    for part, inputs in _chunks(job, tensors):
        chunk = _evaluate(ops, job, inputs, {}, is_read=True)
        if job.smoothing is not None:
            chunk = ops.softmax_loss(chunk, tensors[-1][part], None, job.smoothing)[0]
        result = ops.put_rows(result, job.program.count, part, chunk)
        del chunk  # before the next one is made
    return result


def backward(
    ops: RowOps, job: RowPass, tensors: Sequence[Tensor], upstream: Tensor, wanted: Sequence[bool]
) -> tuple[list[Tensor | None], Tensor | None]:
    """The gradients of the program's inputs, and each row's loss if the pass ends in one."""
    program, losses = job.program, None
    needs = [at for at, wish in zip(program.inputs, wanted, strict=False) if wish]
    found = {
        at: ops.accumulator(tensor)
        for (at, given), tensor in zip(program.inputs.items(), tensors, strict=False)
        if given.rows is None and at in needs
    }
    sums = dict(found)
    for part, inputs in _chunks(job, tensors):
        inputs |= {at: ops.tracked(inputs[at]) for at in needs}
        with ops.tracking():
            chunk = _evaluate(ops, job, inputs, sums, is_read=job.smoothing is not None)
        gradient = upstream[part]
        if job.smoothing is not None:
            logits = ops.untracked(chunk, copy=program.lines[-1].step.keeps_result)  # type: ignore[union-attr]
            loss, gradient = ops.softmax_loss(logits, tensors[-1][part], gradient, job.smoothing)
            losses = ops.put_rows(losses, program.count, part, loss)
            del logits
        parts = ops.gradients(chunk, gradient, [inputs[at] for at in needs])
        del chunk, gradient
        for at, each in zip(needs, parts, strict=True):
            if each is not None and at in sums:
                sums[at] += each
            elif each is not None:
                found[at] = ops.put_rows(found.get(at), program.count, part, each)
    return [found.get(at) for at in program.inputs], losses


def _chunks(job: RowPass, tensors: Sequence[Tensor]) -> Iterator[tuple[slice, dict[int, Tensor]]]:
    inputs, rows = list(zip(job.program.inputs.items(), tensors, strict=False)), job.rows
    for start in range(0, job.program.count, rows):
        part = slice(start, start + rows)
        yield part, {at: x if given.rows is None else x[part] for (at, given), x in inputs}


def _evaluate(
    ops: RowOps, job: RowPass, inputs: dict[int, Tensor], sums: dict[int, Tensor], is_read: bool
) -> Tensor:
    """A product adds to its weight's gradient in `sums` itself, so that no second one is made.

    Unless the result `is_read`, a last product is not run, as its gradient does not need it.
    """
    lines, values = job.program.lines, dict(inputs)
    last_reader = {read: at for at, line in enumerate(lines) for read in line.reads}
    for at, (step, reads, *_) in enumerate(lines):
        if step is None:
            continue
        operands = [values[read] for read in reads]
        for read in set(reads):
            if last_reader[read] == at:
                del values[read]
        if step.run is not None:
            values[at] = step.run(*operands)
        else:
            values[at] = ops.product(sums.get(reads[1]), is_read or at in last_reader, *operands)
    return values[len(lines) - 1]
