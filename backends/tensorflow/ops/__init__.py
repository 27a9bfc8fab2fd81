"""What each of TensorFlow's ops is like. Every strategy asks here, and nowhere else.

`traits` says whether an op can be repeated, and what its gradient reads. `reach` says which
positions of its input each position of its result reads. `costs` has its time and scratch memory.
"""
