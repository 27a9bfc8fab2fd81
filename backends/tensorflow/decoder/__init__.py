"""The decoder's loop and the step buffer in TensorFlow."""
