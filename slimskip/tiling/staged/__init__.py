"""Tiles with cuts between them, for a model that no halo makes exact, or only a wasteful one."""
