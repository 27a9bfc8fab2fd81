"""Tracing and running a torch model, or a Keras model on torch, for `tiled`."""
