"""The observers: one for each source of evidence, all of one shape."""
