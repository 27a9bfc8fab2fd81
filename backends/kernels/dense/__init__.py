"""The kernels of the dense block and the transition."""
