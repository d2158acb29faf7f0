"""How the scripts and ranks that a cell starts are reached, and ended."""
