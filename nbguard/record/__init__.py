"""The flight record: what a run leaves on disk, for reading even after its kernel has gone."""
