"""Tracing and running a Keras model on TensorFlow, or a function of a tensor, for `tiled`."""
