"""Run a network over an input that does not fit, tile by tile, with the whole-input result.

1. The model runs on a tensor without data. Ops are followed, not layer classes, and each says which
   positions of its input a position reads.
2. A tile is the image less a multiple of the total stride at each end. Every size in the network
   then keeps its remainders, so padding and rounding fall as they do for the whole image.
3. Each tile's share of the result is followed back through the ops, to the input that it needs.
4. The model is traced again at the tiles' shape. If its ops differ, its code depends on the size.
5. The model itself runs on each tile, and `seams` checks the proof against real results.

Where no tile can be exact, or halos would be wasteful, `staged` runs a trace in slabs instead.
"""

from slimskip.tiling.run import tiled as tiled
