"""A guard's life cycle and its watchdog. Not `guard`, which would hide `nbguard.guard()`."""
