"""Run a network over an input that does not fit, tile by tile, with the whole-input result."""

from slimskip.tiling.run import tiled as tiled
