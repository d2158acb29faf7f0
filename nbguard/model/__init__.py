"""Evidence, findings and reports as frozen dataclasses, and their JSON."""
