"""Readings of processes, stacks, the host and the GPUs."""
