"""Classes of other libraries that have a hand-written pass, and how each is run by it."""
