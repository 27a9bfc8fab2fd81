"""Planning in a traced graph, with or without XLA."""
