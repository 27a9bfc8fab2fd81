"""The dense passes through the Triton kernels, from TensorFlow."""
