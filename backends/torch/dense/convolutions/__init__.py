"""A stage's convolution on one chunk, forward and backward. Kernels are [out, in, *size]."""
