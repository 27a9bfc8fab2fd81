"""The dispatch modes through which the ops of a forward pass, and its writes, are seen."""
