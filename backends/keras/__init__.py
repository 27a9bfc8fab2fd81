"""What is the same on every backend of Keras. Only Keras users import this."""

from slimskip.backends.frameworks import require

require("keras", extra="keras")
