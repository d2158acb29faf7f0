"""A guard's life cycle, its watchdog, and the decision to stop. Nothing here knows of IPython."""
