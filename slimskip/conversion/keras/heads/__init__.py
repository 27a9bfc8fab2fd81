"""Training and evaluating a converted model without making its logits.

Keras's own step still runs. The model's call stops short of the head, and returns `DeferredLogits`.
The compiled loss and metrics then get each token's value from those, a chunk of rows at a time, and
weigh and reduce the values as they always do.

- `step` joins the files below for the length of one `train_step` or `test_step`.
- `compiled` knows which losses and metrics can do without the logits, and reroutes them.
- `planner` decides whether that is worth it, from the `sizes` of the heads.
- `logits` computes with the deferred logits, and `linear` reads a head for the fused pass.
- `capture` stops the model's call at its heads.
- `search` finds the head in the model's graph.
"""
