"""What greedy decoding, sampling and beam search do alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from slimskip.backends.algorithms.decoding import Network, take_step
from slimskip.backends.algorithms.loss.softmax_check import SoftmaxCheck
from slimskip.backends.protocols.decoder import DecoderOps, Named
from slimskip.backends.protocols.types import Nest, Tensor


@dataclass
class Loop:
    """Its carry has "at", "token", "state", "running", "lengths", "scores" and "buffers".

    `end` and `pad` are integer tensors: scalars, or one token a row.
    """

    ops: DecoderOps
    network: Network
    context: Nest
    max_steps: int
    end: Tensor | None
    pad: Tensor | None
    wants_extras: bool
    _rebuild: Callable[[Sequence[Tensor]], Nest] | None = field(default=None, init=False)

    def run(self, advance: Callable[[Named], Named], carry: Named) -> Named:
        # The first step runs ahead of the loop, because a graph must know what its loop carries.
        carry = advance(carry | {"at": 0, "buffers": None})
        return self.ops.repeat_while(self._unfinished, advance, carry)  # type: ignore[no-any-return]

    def _unfinished(self, carry: Named) -> Tensor:
        more = carry["at"] < self.max_steps
        return more if self.end is None else self.ops.any(carry["running"]) & more

    def step(self, carry: Named) -> tuple[Tensor, Nest, list[Tensor], Tensor | None]:
        """The head's outputs, the state and the flat extras; and after the first step of tokens, a
        scalar to add to the scores, as from `require_all`.
        """
        ops, head, token = self.ops, self.network.head, carry["token"]
        features, state, extras = take_step(
            self.network, token, carry["state"], self.context, needs_extras=self.wants_extras
        )
        leaves: list[Tensor] = []
        if self.wants_extras:
            leaves, self._rebuild = ops.flatten(extras)
        if carry["buffers"] is not None or len(token.shape) > 1:
            return head.outputs(ops, features), state, leaves, None
        check = head.softmax_check(ops)
        outputs = head.outputs(ops, features, check)
        return outputs, state, leaves, self._fault(check, outputs, token)

    def _fault(self, check: SoftmaxCheck, outputs: Tensor, token: Tensor) -> Tensor:
        ops, classes, faults = self.ops, outputs.shape[-1], [check.fault()]
        if self.end is not None:
            rule = f"`end_token` must lie in the head's vocabulary, from 0 to {classes - 1}."
            holds = (self.end >= 0) & (self.end < classes)
            faults.append(ops.require_all(holds, self.end, f"{rule} Received:"))
        if self.pad is not None:
            rule = "`pad_token` must fit the dtype of `start`."
            holds = ops.cast(ops.cast(self.pad, token), self.pad) == self.pad
            faults.append(ops.require_all(holds, self.pad, f"{rule} Received:"))
        zero = ops.widen(ops.cast(ops.arange(1, token)[0], outputs))
        return sum((ops.cast(fault, zero) for fault in faults if fault is not None), zero)

    def following(
        self, carry: Named, token: Tensor, running: Tensor, beside: Sequence[Tensor]
    ) -> Named:
        """Write this step's `token` and the tensors `beside` it, and return the carry's changes."""
        ops, written = self.ops, token
        if self.end is not None:
            pad = self.end if self.pad is None else self.pad
            written = ops.where(running, token, ops.cast(pad, token))
            running = running & (token != ops.cast(self.end, token))
        values = [written, *beside]
        buffers = carry["buffers"] or [ops.new_buffer(self.max_steps) for _ in values]
        if len(buffers) != len(values):
            raise ValueError(
                "`step` must return extras of the same structure every time. "
                "Received: another structure than at step 0"
            )
        return {
            "at": carry["at"] + 1,
            # A row that has ended goes on reading real tokens: the padding may have no embedding.
            "token": token,
            "running": running,
            "buffers": [to.write(carry["at"], x) for to, x in zip(buffers, values, strict=True)],
        }

    def extras(self, leaves: Sequence[Tensor]) -> Nest:
        return self._rebuild(leaves) if self._rebuild else None
