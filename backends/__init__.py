"""The algorithms, the kernels, and what each framework supplies to run them."""
