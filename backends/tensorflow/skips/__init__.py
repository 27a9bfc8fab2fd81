"""Skip sums, graphs and concatenations in TensorFlow."""
