"""The dense block and the transition in torch.

The store is the output, in the input's memory layout. Forcing channels-last would change later
dropout masks, which torch fills in memory order. Nothing is kept on the module, and every weight is
an explicit input of the autograd function. Threads, replicas and `functional_call` depend on that.

`choice` picks among four sets of primitives: Triton kernels, whole-tensor ops for other
accelerators, few calls for tiny inputs, and chunks for a CPU.
"""
