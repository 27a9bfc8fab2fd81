"""The GPU command. `catalogue` lists its parts, and is the place to add one."""
