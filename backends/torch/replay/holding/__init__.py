"""Holding a tensor from one pass to the next: its layout, its version, hooks and streams."""
