"""Training in slabs, for a budget that recomputing cannot meet.

`training` decides for each kind of step. `deferral` runs the model's Python, once, and needs
`trial`, `script` and `sources` for that. `execution` runs the program as one autograd node.
"""
