"""Converting a Keras model. Each file uses only those after it.

- `models` makes the new model: a `ConvertedModel` for a plain graph, and else a `subclassed` copy.
- `conversion` runs that model's calls under a plan.
- `lean_graph` runs a Functional model's graph, with the parts that `fusing` finds in it.
- `recurrent` runs recurrent layers in segments.
- `heads` keeps the logits out of `fit` and `evaluate`.
- `graph` reads Keras's graph, and `stand_ins` replaces methods for the length of a call.
"""

# `Recompute` is built on this package, which in turn uses the other layers. So they load first.
import slimskip.layers.keras  # noqa: F401
