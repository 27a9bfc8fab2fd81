"""Running any TensorFlow code under a plan.

The code runs once, and the user's tape records it as always. We then take over the tape's entry for
each pure op. Its gradient function stays TensorFlow's own, but gets tensors that are made again by
running the recorded ops. Whatever is not taken over keeps what it keeps in plain code.
"""
