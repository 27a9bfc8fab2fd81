"""Recording a model's ops on fake tensors, for the strategies that must know a step before it runs.

`recorder` makes the recording. `proof` reads from it whether tiles are exact, `rehearsal` whether
recomputing would fit, and `slabs.translation` the program that runs in slabs.
"""
