"""Each forward and backward pass, written once and free of any framework."""
