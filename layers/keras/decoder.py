"""A step-by-step decoder whose loss never holds the logits."""

import numbers
from collections.abc import Sequence
from functools import partial
from typing import Any

from slimskip.backends.algorithms import decoding
from slimskip.backends.algorithms.decoding import Network, take_step
from slimskip.backends.algorithms.generation import Generation, Sampling, generate
from slimskip.backends.algorithms.loss.scoring import Projection, Reduction
from slimskip.backends.keras.internals import flatten_layers, mask_of, set_mask
from slimskip.layers import decoder_checks as checks
from slimskip.layers.checks import Mode, check_count, mode_property
from slimskip.layers.keras.decoding import heads, inputs, rows, steps
from slimskip.layers.keras.decoding.added_loss import add_loss_of
from slimskip.layers.keras.decoding.loss_requests import request_for
from slimskip.layers.keras.dispatch import backend, keras, runs_lean


@keras.saving.register_keras_serializable(package="slimskip")
class Decoder(keras.Layer):
    """Runs `step` once for each token, and `head` on the features that it gives.

    Args:
        step: a layer; `step(token, state, context)` returns `(features, state)` or
            `(features, state, extras)`. `token` is [batch] and `features` is [batch, width]; the
            others are any nests of tensors.
        head: maps features to logits. A `Dense` is applied in chunks, and so is a
            `ReversibleEmbedding`, which ties the head to the step's embedding. Any other layer
            is called at each step and recomputed with it. It must treat each row on its own, which
            is checked.
        mode: "lean" recomputes the steps and chunks the head, "fast" only chunks the head, and
            "plain" is the ordinary loop.
        segment_steps: how many steps lie between the states that "lean" keeps.
        seed: for `teacher_forcing` and for sampling.
        loss: a Keras loss, its name, or `loss(y_true, y_pred)` for one step, in place of the
            cross-entropy.
        logit_soft_cap: squash the head's outputs into ±cap, as `cap * tanh(outputs / cap)`.
    """

    mode = mode_property()

    def __init__(
        self,
        step: Any,
        head: Any,
        *,
        mode: Mode = "lean",
        segment_steps: int | None = None,
        seed: int | None = None,
        loss: Any = None,
        logit_soft_cap: float | None = None,
        **kwargs: Any,
    ) -> None:
        # The step and the head cast what they take; the weights of the loss must not be rounded.
        super().__init__(**{"autocast": False, **kwargs})
        checks.check_parts(step, head, keras.Layer)
        self.step = step
        self.head = head
        self.mode = mode
        self.segment_steps = checks.check_segment_steps(segment_steps)
        self.loss = checks.check_loss(keras.losses.get(loss))
        self.logit_soft_cap = checks.check_soft_cap(logit_soft_cap)
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.supports_masking = True

    def call(
        self,
        tokens: Any,
        state: Any = None,
        context: Any = None,
        *,
        targets: Any = None,
        returns: str | Sequence[str] | None = None,
        teacher_forcing: Any = 1.0,
        weights: Any = None,
        mask: Any = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: Reduction = "mean",
        add_loss: bool = False,
        training: bool | None = None,
    ) -> Any:
        """The logits [batch, steps, vocabulary] or, given `targets`, their cross-entropy.

        Args:
            tokens: [batch, steps], the input of each step; or float frames [batch, steps, ...].
            state: what the first step receives.
            context: what every step receives, with its Keras masks.
            targets: [batch, steps], what each step should predict.
            returns: "loss", "logits", "log_probs", "predictions", "extras" or "state", or a
                sequence of these for a tuple.
            teacher_forcing: the chance that a step reads `tokens` and not the previous prediction
                (a number or a scalar variable), or a boolean [batch, steps] that says where.
            weights: [batch, steps], a factor for each token's loss.
            mask: [batch, steps], false where a token is left out of the loss. The Keras masks of
                `tokens` and `targets` count too.
            ignore_index: a target that is left out of the loss.
            label_smoothing: the share of each target that is spread over the vocabulary.
            reduction: "sum"; "mean", the sum divided by the counted tokens' weight; or "none".
            add_loss: also hand the loss to `fit`, which then takes no `y`.
        """
        checks.check_tokens(tokens)
        leading = tuple(tokens.shape)[:2]
        mask = inputs.joint_mask("`tokens`", leading, mask, mask_of(tokens), mask_of(targets))
        request = request_for(self)
        if request and targets is None:
            options = {"teacher_forcing": teacher_forcing, "label_smoothing": label_smoothing}
            again = partial(self.call, tokens, state, context, training=training, **options)
            return request.take(again, 2, weights, mask, ignore_index)
        names = checks.check_returns(returns, checks.RESULTS, has_targets=targets is not None)
        inputs.check_add_loss(add_loss, targets, reduction)
        tokens = inputs.tokens_or_frames(tokens, 2)
        settings = ignore_index, label_smoothing, reduction
        function = None if self.loss is None else self._step_loss
        objective = inputs.objective(
            "`tokens`", leading, targets, weights, mask, settings, function
        )
        state, context = inputs.without_masks(state), steps.with_masks(context)
        if not (self.step.built and self.head.built):
            with keras.StatelessScope():  # builds both, and leaves their seeds as they are
                network = steps.Caller(self.step, self.head, training).network(
                    Projection(self.head)
                )
                first = take_step(network, tokens[:, 0], state, context, needs_extras=False)
                heads.call_head(self.head, first[0], training)
        lean = runs_lean(self.mode, "decoder")
        decode = backend.uncompiled(decoding.decode) if lean else decoding.decode
        results = decode(
            *self._engine(training, could_stack=lean),
            tokens,
            state,
            context,
            returns=(*names, "loss") if add_loss else names,
            forced=self._forced(teacher_forcing, tokens),
            objective=objective,
        )
        if add_loss:
            add_loss_of(self, results["loss"], is_weighted=weights is not None)
        for name in {"logits", "log_probs", "predictions"}.intersection(names):
            set_mask(results[name], mask)
        return checks.as_requested(results, returns, names)

    def generate(
        self,
        start: Any,
        state: Any = None,
        context: Any = None,
        *,
        max_steps: int,
        end_token: Any = None,
        pad_token: int | None = None,
        sample: bool = False,
        temperature: float = 1.0,
        top_k: int | None = None,
        extras: bool = False,
        beams: int = 1,
        length_penalty: float = 0.0,
        best: int | None = None,
        training: bool = False,
    ) -> Generation:
        """Decode from `start` [batch], without gradients, until every row has ended.

        Args:
            max_steps: the most tokens a row may get.
            end_token: the token that ends a row: one for all, or a tensor with one for each.
            pad_token: what fills a row after its end. By default its end token.
            sample: draw each token, in place of taking the likeliest.
            temperature: divides the logits before the draw.
            top_k: draw among this many likeliest tokens only.
            extras: also stack the step's extras.
            beams: how many candidates each row follows. 1 is greedy.
            length_penalty: beams are ranked by score / length ** length_penalty.
            best: return this many beams of each row, on a new axis 1, the best first.
            training: passed to the step and the head.
        """
        start = inputs.tokens_or_frames(start, 1)
        checks.check_start(start)
        temperature, top_k = checks.check_sampling(sample, temperature, top_k)
        chosen = checks.check_beams(beams, length_penalty, best, sample)
        checks.check_frame_options(start, end_token=end_token, sample=sample or None, beams=chosen)
        state, context = keras.tree.map_structure(inputs.from_numpy, (state, context))

        def draw(logits: Any) -> Any:
            return keras.random.categorical(logits, 1, seed=self.seed_generator)[:, 0]

        ops, network = self._engine(training)
        return generate(
            ops,
            network,
            start,
            inputs.without_masks(state),
            steps.with_masks(context),
            max_steps=check_count("max_steps", max_steps),
            end=inputs.per_row("end_token", end_token, start),
            pad=inputs.per_row("pad_token", pad_token, start),
            sampling=Sampling(draw, temperature, top_k) if sample else None,
            beams=chosen,
            wants_extras=extras,
        )

    def _engine(self, training: bool | None, *, could_stack: bool = False) -> tuple[Any, Network]:
        length = checks.check_segment_steps(self.segment_steps)
        ops, projection = heads.engine(self, self.step, self.mode, length, training)
        check = partial(rows.check_steps_apart, self, training, could_stack)
        projection = checks.checking_first(projection, check)
        return ops, steps.Caller(self.step, self.head, training).network(projection)

    def _step_loss(self, outputs: Any, targets: Any) -> Any:
        function = self.loss.call if isinstance(self.loss, keras.losses.Loss) else self.loss
        return function(targets, outputs)

    def _forced(self, teacher_forcing: Any, tokens: Any) -> Any:
        chance: Any
        if isinstance(teacher_forcing, numbers.Real | str | None):
            chance = checks.check_chance(teacher_forcing)
            if chance in (0, 1):
                return None if chance else keras.ops.zeros(keras.ops.shape(tokens)[:2], "bool")
        else:
            chance = keras.ops.convert_to_tensor(teacher_forcing)
            if len(chance.shape):
                checks.check_forcing(chance, tokens)
                return chance
            chance = keras.ops.cast(chance, "float32")
        shape = keras.ops.shape(tokens)[:2]
        return keras.random.uniform(shape, dtype="float32", seed=self.seed_generator) < chance

    def compute_mask(self, tokens: Any, previous_mask: Any) -> None:
        """`call` sets the masks, since only some of the results have one."""

    def compute_output_spec(
        self, tokens: Any, state: Any = None, context: Any = None, **options: Any
    ) -> Any:
        checks.check_tokens(tokens)
        returns, has_targets = options.get("returns"), options.get("targets") is not None
        names = checks.check_returns(returns, checks.RESULTS, has_targets=has_targets)
        batch, count, *frame = tokens.shape
        token = keras.KerasTensor(
            (batch, *frame), tokens.dtype if frame else inputs.integer_dtype(tokens)
        )
        network = Network(partial(steps.call_symbolically, self.step), Projection(self.head))
        features, state, extras = take_step(
            network, token, state, context, needs_extras="extras" in names
        )
        logits = heads.call_head(self.head, features, None)

        def each(nest: Any, *added: int | None) -> Any:
            def spec(x: Any) -> Any:
                return keras.KerasTensor((*x.shape[:1], *added, *x.shape[1:]), x.dtype)

            return keras.tree.map_structure(lambda x: spec(x) if hasattr(x, "shape") else x, nest)

        like = heads.an_index() if frame else tokens
        specs = inputs.score_specs((batch, count), logits, like, options.get("reduction"))
        specs |= {
            "logits": each(logits, count),
            "extras": each(extras, count),
            "state": each(state),
        }
        return steps.with_stand_ins(checks.as_requested(specs, returns, names))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return steps.with_nones(super().__call__(*args, **kwargs))

    def build(self, tokens_shape: Any) -> None:
        """The step and the head are built by their first call."""

    def get_config(self) -> dict[str, Any]:
        inner = list(flatten_layers(self.step))
        # A head that is part of the step is stored as its place there, so that it stays tied.
        places = [place for place, layer in enumerate(inner) if layer is self.head]
        serialize = keras.saving.serialize_keras_object
        return {
            **super().get_config(),
            "step": serialize(self.step),
            "head": places[0] if places else serialize(self.head),
            "mode": self.mode,
            "segment_steps": self.segment_steps,
            "seed": self.seed,
            "loss": serialize(self.loss),
            "logit_soft_cap": self.logit_soft_cap,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Decoder":
        deserialize = keras.saving.deserialize_keras_object
        step, head = deserialize(config["step"]), config["head"]
        head = list(flatten_layers(step))[head] if isinstance(head, int) else deserialize(head)
        return cls(**{**config, "step": step, "head": head})
