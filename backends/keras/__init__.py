"""What is the same on every backend of Keras. Only Keras users import this."""
