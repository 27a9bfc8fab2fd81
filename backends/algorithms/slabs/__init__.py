"""Running a traced network stage by stage, each stage a slab at a time.

Recomputing cannot go below the few whole tensors that one op needs, and tiles of the whole network
fail at each norm. So the network is cut. Only the tensors at the cuts exist whole, and all that
lies between two cuts is made for one slab of the result and dropped again.

`program` is the traced network, and `geometry` says which positions each op reads. `windows`
follows a slab back through a stage. `schedule` chooses the cuts and the slabs, from the estimates
in `stages`. `executor` runs them, forward and backward.
"""
