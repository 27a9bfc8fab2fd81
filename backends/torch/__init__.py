"""The primitives in torch ops, and the bridges into autograd."""

from slimskip.backends.frameworks import require

require("torch")
