"""Converting a Keras model."""

# `Recompute` is built on this package, which in turn uses the other layers. So they load first.
import slimskip.layers.keras  # noqa: F401
