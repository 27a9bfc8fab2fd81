"""A step-by-step decoder whose loss never holds the logits."""

import numbers
from collections.abc import Sequence
from typing import Any

from slimskip.backends.algorithms import decoding, generation
from slimskip.backends.algorithms.decoding import Reduction, take_step
from slimskip.backends.algorithms.generation import Generation, Sampling
from slimskip.backends.keras import scope
from slimskip.backends.keras.decoder import PlainDecoderOps
from slimskip.backends.keras.internals import flatten_layers, mask_of, set_mask
from slimskip.layers import decoder_checks as checks
from slimskip.layers.checks import Mode, check_count, mode_property
from slimskip.layers.keras import decoder_inputs as inputs
from slimskip.layers.keras import decoder_parts as parts
from slimskip.layers.keras.dispatch import backend, keras, runs_lean


@keras.saving.register_keras_serializable(package="slimskip")
class Decoder(keras.Layer):
    """Runs `step` once for each token, and `head` on the features that it gives.

    Args:
        step: a layer; `step(token, state, context)` returns `(features, state)` or
            `(features, state, extras)`. `token` is [batch] and `features` is [batch, width]; the
            others are any nests of tensors.
        head: maps features to logits. A `Dense` without activation is applied in chunks, and so is
            a `ReversibleEmbedding`, which ties the head to the step's embedding. Any other layer
            is called at each step and recomputed with it.
        mode: "lean" recomputes the steps and chunks the head, "fast" only chunks the head, and
            "plain" is the ordinary loop.
        segment_steps: how many steps lie between the states that "lean" keeps.
        seed: for `teacher_forcing` and for sampling.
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
        **kwargs: Any,
    ) -> None:
        # The step and the head cast what they take; the weights of the loss must not be rounded.
        super().__init__(**{"autocast": False, **kwargs})
        checks.check_parts(step, head, keras.Layer)
        self.step = step
        self.head = head
        self.mode = mode
        self.segment_steps = checks.check_segment_steps(segment_steps)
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
            tokens: [batch, steps], the input of each step.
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
            add_loss: also hand the loss to `fit`, so that `compile` needs none.
        """
        checks.check_tokens(tokens.shape)
        names = checks.check_returns(returns, has_targets=targets is not None)
        if add_loss and (targets is None or reduction == "none"):
            raise ValueError(
                "add_loss=True needs `targets`, and a `reduction` to one number. Received: "
                f"targets={None if targets is None else '...'}, reduction={reduction!r}"
            )
        mask = inputs.joint_mask(tokens, mask, mask_of(tokens), mask_of(targets))
        tokens = inputs.integers(tokens)
        objective = checks.check_objective(
            tokens,
            None if targets is None else inputs.integers(targets),
            None if weights is None else keras.ops.convert_to_tensor(weights),
            mask,
            ignore_index,
            label_smoothing,
            reduction,
        )
        state, context = inputs.without_masks(state), parts.with_masks(context)
        caller = parts.Caller(self.step, self.head, training)
        if not (self.step.built and self.head.built):
            with keras.StatelessScope():  # builds both, and leaves their seeds as they are
                network = caller.network()
                first = take_step(network, tokens[:, 0], state, context, needs_extras=False)
                network.head(first[0])
        ops, linear = self._engine(bool(training))
        lean = runs_lean(self.mode, "decoder")
        decode = backend.uncompiled(decoding.decode) if lean else decoding.decode
        results = decode(
            ops,
            caller.network(parts.linear_weights(self.head) if linear else None),
            tokens,
            state,
            context,
            returns=(*names, "loss") if add_loss else names,
            forced=self._forced(teacher_forcing, tokens),
            objective=objective,
        )
        if add_loss:
            self.add_loss(results["loss"])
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
            training: passed to the step and the head.
        """
        start = inputs.integers(start)
        checks.check_start(start.shape)
        temperature, top_k = checks.check_sampling(sample, temperature, top_k)
        state, context = keras.tree.map_structure(inputs.from_numpy, (state, context))

        def draw(logits: Any) -> Any:
            return keras.random.categorical(logits, 1, seed=self.seed_generator)[:, 0]

        return generation.generate(
            self._engine(training)[0],
            parts.Caller(self.step, self.head, training).network(),
            start,
            inputs.without_masks(state),
            parts.with_masks(context),
            max_steps=check_count("max_steps", max_steps),
            end=inputs.per_row("end_token", end_token, start),
            pad=inputs.per_row("pad_token", pad_token, start),
            sampling=Sampling(draw, temperature, top_k) if sample else None,
            wants_extras=extras,
        )

    def _engine(self, training: bool) -> Any:
        """The backend's primitives, and whether they may use the head's weights directly."""
        # While Keras only traces shapes, weights that have just been made have no values yet.
        tracing = any(scope.stored_value(variable) is None for variable in self.variables)
        mode: str = self.mode if runs_lean(self.mode, "decoder") and not tracing else "plain"
        length = checks.check_segment_steps(self.segment_steps)
        if backend.decoder is None:
            return PlainDecoderOps(), False
        return backend.decoder(self.step, self.head, mode, length, training)

    def _forced(self, teacher_forcing: Any, tokens: Any) -> Any:
        chance: Any
        if isinstance(teacher_forcing, numbers.Real | str | None):
            chance = checks.check_chance(teacher_forcing)
            if chance in (0, 1):
                return None if chance else keras.ops.zeros_like(tokens, dtype="bool")
        else:
            chance = keras.ops.convert_to_tensor(teacher_forcing)
            if len(chance.shape):
                checks.check_forcing(chance, tokens)
                return chance
            chance = keras.ops.cast(chance, "float32")
        shape = keras.ops.shape(tokens)
        return keras.random.uniform(shape, dtype="float32", seed=self.seed_generator) < chance

    def compute_mask(self, tokens: Any, previous_mask: Any) -> None:
        """`call` sets the masks, since only some of the results have one."""

    def compute_output_spec(
        self, tokens: Any, state: Any = None, context: Any = None, **options: Any
    ) -> Any:
        checks.check_tokens(tokens.shape)
        returns = options.get("returns")
        names = checks.check_returns(returns, has_targets=options.get("targets") is not None)
        batch, steps = tokens.shape
        token = keras.KerasTensor((batch,), inputs.integer_dtype(tokens))
        network = decoding.Network(self.step, self.head)
        features, state, extras = take_step(
            network, token, state, context, needs_extras="extras" in names
        )
        logits = parts.call_head(self.head, features, None)
        wide = "float64" if logits.dtype == "float64" else "float32"

        def stacked(like: Any, dtype: str | None = None) -> Any:
            shape = (like.shape[0], steps, *like.shape[1:])
            return keras.KerasTensor(shape, dtype or like.dtype)

        def each(make: Any, nest: Any) -> Any:
            return keras.tree.map_structure(lambda x: x if x is None else make(x), nest)

        unreduced = options.get("reduction") == "none"
        specs = {
            "loss": keras.KerasTensor(tokens.shape if unreduced else (), wide),
            "logits": stacked(logits),
            "log_probs": stacked(logits, wide),
            "predictions": stacked(token),
            "extras": each(stacked, extras) if "extras" in names else None,
            "state": each(lambda x: keras.KerasTensor(x.shape, x.dtype), state),
        }
        return checks.as_requested(specs, returns, names)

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
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Decoder":
        deserialize = keras.saving.deserialize_keras_object
        step, head = deserialize(config["step"]), config["head"]
        head = list(flatten_layers(step))[head] if isinstance(head, int) else deserialize(head)
        return cls(**{**config, "step": step, "head": head})
