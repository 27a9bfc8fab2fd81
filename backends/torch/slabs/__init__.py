"""Running a traced torch model on tiles or on slabs."""
