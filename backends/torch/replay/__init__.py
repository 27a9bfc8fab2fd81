"""Making activations again in backward, by replaying torch's ops. Users' Python runs only once.

The forward pass builds the real autograd graph, so hooks, DDP, auxiliary losses and second
derivatives work as ever. A dispatch mode records each op meanwhile, and saved-tensor hooks hand
autograd a slot in place of each tensor. The same ops on the same inputs give the same bits.
Whatever might not do so is kept, so the worst case is a smaller saving.

`regions` replays stretches that a layer marks out. `planned` leaves the choice to the planner.
"""
