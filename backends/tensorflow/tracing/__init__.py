"""Reading a traced graph, for a plan, for a proof of tiles or for a program of slabs."""
