"""Every change that nbguard makes to something that is not its own.

`registry` declares each one, and `installer` applies and removes them. The other modules are the kinds of
change. `python dev.py lint` forbids such changes anywhere else. Every worker imports this package, so it
imports little.
"""
