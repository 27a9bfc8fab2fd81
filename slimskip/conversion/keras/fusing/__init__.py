"""Finding the dense blocks and transitions of a Keras graph, for the fused passes."""
