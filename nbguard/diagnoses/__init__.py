"""Evidence to findings: a file for each diagnosis or close family. `core` finds and runs them."""
