"""What `nbguard run` and its kernel say to each other."""

METADATA = "nbguardRunner"  # a key in each request's metadata. It holds the options for every cell
# Commands in the mailbox. Each stops the cell at a step boundary, after a checkpoint.
OUT_OF_TIME = "out-of-time"
TERMINATED = "terminated"
