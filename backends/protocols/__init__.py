"""What a framework supplies so that the algorithms can run on it."""
