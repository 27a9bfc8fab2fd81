"""The primitives in TensorFlow ops, and the bridges into its autodiff."""

from slimskip.backends.frameworks import require

require("tensorflow")
