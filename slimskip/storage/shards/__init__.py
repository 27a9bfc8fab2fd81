"""Shard sets: their index, their writer and their loader."""
