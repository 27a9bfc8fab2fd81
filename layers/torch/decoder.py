"""A step-by-step decoder whose loss never holds the logits."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from slimskip.backends.algorithms import decoding, generation
from slimskip.backends.algorithms.cross_entropy import Head
from slimskip.backends.algorithms.decoding import Network, Reduction
from slimskip.backends.algorithms.generation import Generation, Sampling
from slimskip.backends.torch.decoder.ops import TorchDecoderOps, can_read_weights
from slimskip.backends.torch.guards import uncompiled, usable_mode
from slimskip.layers import decoder_checks as checks
from slimskip.layers.checks import Mode, check_count, mode_property


class Decoder(nn.Module):
    """Runs `step` once for each token, and `head` on the features that it gives.

    Args:
        step: `step(token, state, context)` returns `(features, state)` or
            `(features, state, extras)`. `token` is [batch] and `features` is [batch, width]; the
            others are any nests of tensors.
        head: maps features to logits. An `nn.Linear` is applied in chunks; any other module, or
            one with hooks or a parametrisation, is called at each step and recomputed with it.
        mode: "lean" recomputes the steps and chunks the head, "fast" only chunks the head, and
            "plain" is the ordinary loop.
        segment_steps: how many steps "lean" recomputes at once. By default √steps / 4.
    """

    mode = mode_property()

    def __init__(
        self,
        step: nn.Module,
        head: nn.Module,
        *,
        mode: Mode = "lean",
        segment_steps: int | None = None,
    ) -> None:
        super().__init__()
        checks.check_parts(step, head, nn.Module)
        self.step = step
        self.head = head
        self.mode = mode
        self.segment_steps = checks.check_segment_steps(segment_steps)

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
            tokens: [batch, steps], the input of each step.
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
        _check_tensor("tokens", tokens, integer=True)
        checks.check_tokens(tokens.shape)
        for name, value in (("targets", targets), ("weights", weights), ("mask", mask)):
            if value is not None:
                _check_tensor(name, value, integer=name == "targets")
        names = checks.check_returns(returns, has_targets=targets is not None)
        objective = checks.check_objective(
            tokens,
            None if targets is None else targets.long(),
            weights,
            None if mask is None else mask.bool(),
            ignore_index,
            label_smoothing,
            reduction,
        )
        ops = self._ops()
        network = Network(self.step, self.head)
        if ops.mode != "plain" and type(self.head) is nn.Linear and can_read_weights(self.head):
            network = dataclasses.replace(network, linear=Head(self.head.weight, self.head.bias))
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
        """
        _check_tensor("start", start, integer=True)
        checks.check_start(start.shape)
        temperature, top_k = checks.check_sampling(sample, temperature, top_k)

        def draw(logits: Tensor) -> Tensor:
            return torch.multinomial(logits.softmax(-1), 1, generator=generator)[:, 0]

        return generation.generate(
            self._ops(),
            Network(self.step, self.head),
            start,
            state,
            context,
            max_steps=check_count("max_steps", max_steps),
            end=_per_row("end_token", end_token, start),
            pad=_per_row("pad_token", pad_token, start),
            sampling=Sampling(draw, temperature, top_k) if sample else None,
            wants_extras=extras,
        )

    def _ops(self) -> TorchDecoderOps:
        mode = usable_mode(self.mode, "Decoder")
        segment_steps = checks.check_segment_steps(self.segment_steps)
        return TorchDecoderOps(self.step, self.head, mode, segment_steps)


def _check_tensor(name: str, value: object, *, integer: bool) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"`{name}` must be a tensor. Received: {type(value).__name__}")
    if integer:
        checks.check_integers(name, value)


def _per_row(name: str, token: int | Tensor | None, start: Tensor) -> Tensor | None:
    if token is None:
        return None
    tensor = torch.as_tensor(token, device=start.device)
    checks.check_row_token(name, tensor, start)
    return tensor.to(start.dtype)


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
        return torch.zeros_like(tokens, dtype=torch.bool)
    return torch.rand(tokens.shape, device=tokens.device) < chance
