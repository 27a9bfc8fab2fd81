"""Deferred tensors: the torch side of `backends/algorithms/rows`.

An op is put off below autograd, so the graph above is plain code's, node for node. A deferred
tensor that is made after all therefore gives plain code's bits, in both passes.

Only the call that makes the rows narrow is replaced, by a function that works in chunks. Its
backward sends gradients straight to the chain's inputs, and none down the plain nodes. If somebody
watches those, with a hook for one, it does the opposite.

`tape` starts a chain, `rules` extends it, `calls` ends it, and `chunked` runs it. `tensor` is what
the user's code holds, `nodes` can make it whole, and `sources` guards what it is made from.
"""
