"""What each of torch's ops is like. Every strategy asks here, and nowhere else.

`traits` says what an op writes and draws, and whether it can be repeated. `reach` says which
positions of its input each position of its result reads. `costs` has the time and the scratch
memory of the kernels that a real step runs, and `bounds` the most that an op of a trace may take.
Both get a convolution's from `convolution_costs`. For a budget, `onednn_buffers` adds what oneDNN
may take for one, `product_buffers` does so for products and attention, and `measuring` corrects
the guesses.
"""
