"""A stage's convolution on one tile, forward and backward. Kernels are [out, in, *size]."""
