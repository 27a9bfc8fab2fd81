"""Training in slabs, for a budget that recomputing cannot meet.

`training` decides for each kind of step. `forward_pass` runs the model's Python, once, and needs
`trial`, `script`, `whole_calls` and `hidden_state` for that. `execution` runs the program as one
autograd node.
"""
