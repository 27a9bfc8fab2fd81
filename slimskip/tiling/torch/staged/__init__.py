"""A torch model as a program of slabs: recording it, and the ops that run it."""
