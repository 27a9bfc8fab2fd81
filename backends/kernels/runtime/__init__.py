"""Describing, choosing, compiling and launching kernels, from torch or from XLA."""
