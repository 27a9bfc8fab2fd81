"""A head and its loss, computed without ever holding all of the logits."""
