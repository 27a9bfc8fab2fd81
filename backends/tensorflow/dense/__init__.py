"""The dense block and the transition in TensorFlow."""
