"""The dense block and the transition in TensorFlow.

Tensors are immutable, so the store is a list of pieces of about 64 channels. On a GPU there are two
pieces, because each costs the host four products a layer.

A graph would hoist every recomputation to its start, and XLA would merge it with the forward pass.
Control dependencies and barriers hold each piece of work back.
"""
