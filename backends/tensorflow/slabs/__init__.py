"""Running a traced TensorFlow model on tiles or on slabs."""
