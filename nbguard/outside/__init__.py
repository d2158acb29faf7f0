"""The view from another process: status, post-mortems, inspection and checks. It never imports torch."""
