"""Which positions of an image each op reads, for a proof of tiles or a program of slabs."""
