"""Recording a model's ops on fake tensors, for the strategies that must know a step before it runs.

`recorder` makes the recording, with the planner's `Graph` of its storages. `proof` reads from it
whether tiles are exact and what they take, `rehearsal` whether recomputing would fit, and
`slabs.translation` the program that runs in slabs.
"""
