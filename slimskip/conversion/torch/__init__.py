"""Converting a torch module."""

# `Recompute` is built on this package, which in turn uses the other layers. So they load first.
import slimskip.layers.torch  # noqa: F401
