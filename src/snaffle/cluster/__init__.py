"""Turns that any machine can take, and take again. `temporal` hands them to workers, and needs its extra."""
