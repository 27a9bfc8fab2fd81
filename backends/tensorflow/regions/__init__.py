"""Recomputing the regions that a layer marks out, by the replay of `planning` and with no plan.

As under a plan, the code runs once, the user's tape records it, and we take over the entry of each
pure op. A region keeps what it reads from outside. When backward reaches it, one replay makes all
that its gradients read. Regions nest: what an inner one keeps, the outer one makes again.
"""
