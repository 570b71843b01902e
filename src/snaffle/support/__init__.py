"""The few helpers that several plugins share. They know the kernel, and no service."""
