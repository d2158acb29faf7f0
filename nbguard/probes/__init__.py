"""Readings of processes, stacks, stderr and the host."""
