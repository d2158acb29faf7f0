"""What actions and observers need to know about a code, so that they need not know the code itself."""

import enum


class Trait(enum.Flag):
    NONE = 0
    MAY_STOP = enum.auto()  # its watch may end the cell. A failure that is hopeless ends it under any code
    NEEDS_RESTART = enum.auto()  # when it comes of an error that ends the CUDA context
    RECOVERABLE = enum.auto()  # new workers cure it
    SHORTAGE = enum.auto()  # so do fewer workers and less prefetch
    TAINTS = enum.auto()  # its samples must never be loaded in the kernel
    STALL = enum.auto()  # a wait, which the next batch ends
    POLLS = enum.auto()  # the cell moves about while it waits, so a stop must land wherever it is
    SLOW = enum.auto()  # its note is about speed
    HELD = enum.auto()  # the user's variables may hold what runs out, and are worth a search
    ALWAYS_FATAL = enum.auto()  # its words explain a death even with no exit status
