"""What changes the run, or answers for it: recover, stop, save, and commands from outside."""
