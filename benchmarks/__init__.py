"""Timings, kept out of the tests. Run `python dev.py bench`."""
