"""Training in slabs, for a torch step that recomputing alone cannot fit into its budget."""
