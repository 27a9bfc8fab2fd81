"""Following TensorFlow's ops on tensors without data, and the reach of each."""
