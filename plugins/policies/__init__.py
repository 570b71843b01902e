"""What may run, for how long, and what the model may read of it."""
