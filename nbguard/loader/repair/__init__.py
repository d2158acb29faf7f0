"""All that changes how a DataLoader runs."""
