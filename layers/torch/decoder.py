"""A step-by-step decoder whose loss never holds the logits."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from slimskip.backends.algorithms import decoding
from slimskip.backends.algorithms.decoding import Network
from slimskip.backends.algorithms.generation import Generation, Sampling, generate
from slimskip.backends.algorithms.loss.scoring import Reduction
from slimskip.backends.torch.decoder.ops import TorchDecoderOps
from slimskip.backends.torch.guards import uncompiled, usable_mode
from slimskip.layers import decoder_checks as checks
from slimskip.layers.checks import Mode, check_count, mode_property
from slimskip.layers.torch import heads


class Decoder(nn.Module):
    """Runs `step` once for each token, and `head` on the features that it gives.

    Args:
        step: `step(token, state, context)` returns `(features, state)` or
            `(features, state, extras)`. `token` is [batch] and `features` is [batch, width]; the
            others are any nests of tensors.
        head: maps features to logits. An `nn.Linear` is applied in chunks; any other module, or
            one with hooks or a parametrisation, is called at each step and recomputed with it.
            It must treat each row on its own, which is checked.
        mode: "lean" recomputes the steps and chunks the head, "fast" only chunks the head, and
            "plain" is the ordinary loop.
        segment_steps: how many steps "lean" recomputes at once. By default √steps / 4.
        loss: `loss(outputs, targets)` for one step, with the batch axis kept, in place of the
            cross-entropy.
        logit_soft_cap: squash the head's outputs into ±cap, as `cap * tanh(outputs / cap)`.
    """

    mode = mode_property()

    def __init__(
        self,
        step: nn.Module,
        head: nn.Module,
        *,
        mode: Mode = "lean",
        segment_steps: int | None = None,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        logit_soft_cap: float | None = None,
    ) -> None:
        super().__init__()
        checks.check_parts(step, head, nn.Module)
        self.step = step
        self.head = head
        self.mode = mode
        self.segment_steps = checks.check_segment_steps(segment_steps)
        self.loss = checks.check_loss(loss)
        self.logit_soft_cap = checks.check_soft_cap(logit_soft_cap)

    def extra_repr(self) -> str:
        return f"mode={self.mode!r}"

    def forward(
        self,
        tokens: Tensor,
        state: Any = None,
        context: Any = None,
        *,
        targets: Tensor | None = None,
        returns: str | Sequence[str] | None = None,
        teacher_forcing: float | Tensor = 1.0,
        weights: Tensor | None = None,
        mask: Tensor | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: Reduction = "mean",
    ) -> Any:
        """The logits [batch, steps, vocabulary] or, given `targets`, their cross-entropy.

        Args:
            tokens: [batch, steps], the input of each step; or float frames [batch, steps, ...].
            state: what the first step receives.
            context: what every step receives, such as the encoder's output.
            targets: [batch, steps], what each step should predict.
            returns: "loss", "logits", "log_probs", "predictions", "extras" or "state", or a
                sequence of these for a tuple.
            teacher_forcing: the chance that a step reads `tokens` and not the previous prediction,
                or a boolean [batch, steps] that says where. The first step always reads `tokens`.
            weights: [batch, steps], a factor for each token's loss.
            mask: [batch, steps], false where a token is left out of the loss.
            ignore_index: a target that is left out of the loss.
            label_smoothing: the share of each target that is spread over the vocabulary.
            reduction: "sum"; "mean", the sum divided by the counted tokens' weight; or "none".
        """
        tokens = heads.tokens_or_frames("tokens", tokens, 2)
        checks.check_tokens(tokens)
        names = checks.check_returns(returns, checks.RESULTS, has_targets=targets is not None)
        settings, function = (ignore_index, label_smoothing, reduction), getattr(self, "loss", None)
        objective = heads.objective(
            "`tokens`", tokens.shape[:2], targets, weights, mask, settings, function
        )
        ops, network = self._engine()
        if ops.mode != "plain":
            check = partial(heads.check_steps_apart, self.head)
            network = Network(self.step, checks.checking_first(network.head, check))
        decode = decoding.decode if ops.mode == "plain" else uncompiled(decoding.decode)
        forced = _forced(teacher_forcing, tokens)
        results = decode(
            ops, network, tokens, state, context, returns=names, forced=forced, objective=objective
        )
        return checks.as_requested(results, returns, names)

    def generate(
        self,
        start: Tensor,
        state: Any = None,
        context: Any = None,
        *,
        max_steps: int,
        end_token: int | Tensor | None = None,
        pad_token: int | None = None,
        sample: bool = False,
        temperature: float = 1.0,
        top_k: int | None = None,
        generator: torch.Generator | None = None,
        extras: bool = False,
        beams: int = 1,
        length_penalty: float = 0.0,
        best: int | None = None,
    ) -> Generation:
        """Decode from `start` [batch], without gradients, until every row has ended.

        Args:
            max_steps: the most tokens a row may get.
            end_token: the token that ends a row: one for all, or a tensor with one for each.
            pad_token: what fills a row after its end. By default its end token.
            sample: draw each token, in place of taking the likeliest.
            temperature: divides the logits before the draw.
            top_k: draw among this many likeliest tokens only.
            generator: the source of the draws.
            extras: also stack the step's extras.
            beams: how many candidates each row follows. 1 is greedy.
            length_penalty: beams are ranked by score / length ** length_penalty.
            best: return this many beams of each row, on a new axis 1, the best first.
        """
        start = heads.tokens_or_frames("start", start, 1)
        checks.check_start(start)
        temperature, top_k = checks.check_sampling(sample, temperature, top_k)
        chosen = checks.check_beams(beams, length_penalty, best, sample)
        checks.check_frame_options(start, end_token=end_token, sample=sample or None, beams=chosen)

        def draw(logits: Tensor) -> Tensor:
            return torch.multinomial(logits.softmax(-1), 1, generator=generator)[:, 0]

        return generate(
            *self._engine(),
            start,
            state,
            context,
            max_steps=check_count("max_steps", max_steps),
            end=_per_row("end_token", end_token, start),
            pad=_per_row("pad_token", pad_token, start),
            sampling=Sampling(draw, temperature, top_k) if sample else None,
            beams=chosen,
            wants_extras=extras,
        )

    def _engine(self) -> tuple[TorchDecoderOps, Network]:
        mode = usable_mode(self.mode, "Decoder")
        ops = TorchDecoderOps(
            self.step, self.head, mode, checks.check_segment_steps(self.segment_steps)
        )
        cap = getattr(self, "logit_soft_cap", None)  # an older pickle has neither this nor `loss`
        return ops, Network(self.step, heads.projection(self.head, cap, mode))


def _per_row(name: str, token: int | Tensor | None, start: Tensor) -> Tensor | None:
    if token is None:
        return None
    tensor = torch.as_tensor(token, device=start.device)
    checks.check_row_token(name, tensor, start)
    return heads.integers(name, tensor)


def _forced(teacher_forcing: float | Tensor, tokens: Tensor) -> Tensor | None:
    if isinstance(teacher_forcing, Tensor) and teacher_forcing.ndim:
        checks.check_forcing(teacher_forcing, tokens)
        return teacher_forcing
    if isinstance(teacher_forcing, Tensor):
        teacher_forcing = float(teacher_forcing)
    chance = checks.check_chance(teacher_forcing)
    if chance == 1:
        return None
    if chance == 0:
        return tokens.new_zeros(tokens.shape[:2], dtype=torch.bool)
    return torch.rand(tokens.shape[:2], device=tokens.device) < chance
