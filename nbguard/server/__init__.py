"""The jupyter_server extension. It reads records and exit codes, and never sends a kernel a message."""
