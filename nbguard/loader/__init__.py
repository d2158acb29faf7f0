"""Everything that touches the internals of torch's DataLoader."""
