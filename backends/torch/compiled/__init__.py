"""Plans under `torch.compile`.

torch first splits a graph into forward and backward as it always does. The planner then sees both
as lists of `kernels`, `planning` turns its plan into an order of work, and `rewriting` gives
backward copies of the forward kernels whose results are not kept. `internals` stops Inductor
from moving work, so that it makes and frees its buffers in that order.

`compiler` wraps the user's backend to do that. It gets a graph in one of two ways:

- The graph holds a whole call of a converted model, or a whole `with recompute():`, which claims
  it while it is traced.
- A tape is on, because of a graph break or because only blocks are compiled. `callbacks` then
  swaps the backend, and `recording` puts each graph on the tape as one op.

`heads` ends a graph before a language model's head, so that the tape can defer the logits.

Only `callbacks` may be imported before the compiler is.
"""
