"""Rows in, rows out: what each task makes of its input and of the engine's results."""
