"""The jupyter_server extension. It follows kernels by their records and exit codes, not by messages."""
