"""Runs in a kernel, and reads the target of each hook in the registry."""

import atexit
import faulthandler
import gc
import importlib
import os
import signal
import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

from IPython import get_ipython

from nbguard.hooks import forks, pending, registry
from nbguard.hooks.hook import When
from nbguard.hooks.process import Variable
from nbguard.hooks.wrapping import Wrap

IN_THE_KERNEL = (When.LOADED, When.ANY_CELL, When.GUARDED, When.CHECKPOINTING)
shell = get_ipython()


def users(name):
    return shell.user_ns[name]


def signal_handlers():
    status = Path("/proc/self/status").read_text().splitlines()
    caught = [line for line in status if line.startswith("SigCgt")]
    return caught, [str(signal.getsignal(number)) for number in signal.valid_signals()]


READERS = {
    "MAGICS": lambda: sorted(name for names in shell.magics_manager.magics.values() for name in names),
    "CONFIGURABLES": lambda: sum("nbguard" in type(each).__module__ for each in shell.configurables),
    "INPUT_TRANSFORMER": lambda: len(shell.input_transformer_manager.cleanup_transforms),
    "AST_TRANSFORMER": lambda: len(shell.ast_transformers),
    "CELL_EVENTS": lambda: {event: len(callbacks) for event, callbacks in shell.events.callbacks.items()},
    "IOPUB_SEND": lambda: sorted(vars(shell.kernel.iopub_thread)),
    "FORK_WAITS_FOR_WATCHDOG": lambda: len(forks.installed_callbacks),
    "FORK_FORGETS_PARENT": lambda: len(forks.installed_callbacks),
    "REMOVE_RECORD": lambda: has_exit_function(),
    "CRASH_LOG": faulthandler.is_enabled,
    "STACK_SIGNAL": signal_handlers,
    "STDERR": lambda: os.fstat(2).st_ino,
    "INTERRUPT": lambda: str(signal.getsignal(signal.SIGINT)),
    "IOPUB_SCHEDULE": lambda: "schedule" in vars(shell.kernel.iopub_thread),
    "STOP_SIGNAL": lambda: str(signal.getsignal(signal.SIGRTMIN + 7)),
    "PROCESS_AGENT": lambda: ("run" in vars(users("child")), type(users("child")._name).__name__),
    "LOADER_SETTINGS": lambda: (users("loader").num_workers, users("loader").prefetch_factor),
    "SEND_DEFINITIONS": lambda: "reducer_override" in vars(ForkingPickler),
    "FUNCTION_CODE": lambda: id(users("fit").__code__),
    "READ_LOOPS": lambda: pending._caller.function,
    "NO_COLLECTION": gc.isenabled,
    "NEXT_TURN": lambda: str(sys.gettrace()),
    "TERMINATION": lambda: str(signal.getsignal(signal.SIGTERM)),
    "FORK_HOLDS_TERMINATION": lambda: "Termination" in str(forks.installed_callbacks),
    "TERMINATION_BLOCKED": lambda: sorted(map(int, signal.pthread_sigmask(signal.SIG_BLOCK, []))),
}
UNREAD = {
    "WINDOWS_CONSOLE": "tests/test_windows.py has it",
    "TRAINER_CALLBACK": "tests/frameworks has it",
    "TRAINER_SETTINGS": "tests/frameworks has it",
    "ITERATOR_NOTES": "it lasts as long as its iterator",
    "COLLECTION_PUT_OFF": "it lasts for one tick, and tests/kernels/guarding/test_harm.py has it",
    "AWAIT_ALERTS": "it needs an address, and tests/kernels/alerts has it",
    "SIGNAL_WAKEUP": "tests/kernels/actions/test_slurm.py has it",
    "WORKER_DEATHS": "tests/kernels/actions/test_slurm.py has it",
    "TERMINATION_DEFAULT": "the process ends with it",
    "FRAME_TIMER": "it lasts as long as its frame",
}


def has_exit_function():
    """atexit lists nothing, but `unregister` compares each function with what it is given."""
    seen = []

    class Probe:
        def __eq__(self, function):
            seen.append(str(getattr(function, "__module__", "")))
            return False

    atexit.unregister(Probe())
    return any(module.startswith("nbguard") for module in seen)


def owner_and_name(place):
    """None where that library is not loaded."""
    module, path = place.split(":")
    if module not in sys.modules:
        return None
    class_name, _, name = path.rpartition(".")
    owner = getattr(sys.modules[module], class_name) if class_name else sys.modules[module]
    return (owner, name) if name in vars(owner) else None


def kernel_hooks():
    hooks = {name: hook for name, hook in vars(registry).items() if hook in registry.all_hooks()}
    return {name: hook for name, hook in hooks.items() if hook.when in IN_THE_KERNEL}


def wrapped_places():
    hooks = [hook for hook in kernel_hooks().values() if isinstance(hook, Wrap)]
    found = {place: owner_and_name(place) for hook in hooks for place in hook.places}
    return {place: where for place, where in found.items() if where}


def import_libraries():
    """So that no place comes into being between two readings."""
    for name in ("multiprocessing.pool", "concurrent.futures.process", "pexpect", "torch"):
        importlib.import_module(name)


def read(with_loaded):
    """`with_loaded`: also the hooks that stay on between cells. A hook with no reader is a KeyError."""
    state = {place: id(vars(owner)[name]) for place, (owner, name) in wrapped_places().items()}
    state["finders"] = sum("nbguard" in type(finder).__module__ for finder in sys.meta_path)
    for name, hook in kernel_hooks().items():
        if isinstance(hook, Wrap) or name in UNREAD:
            continue
        if isinstance(hook, Variable):
            state[name] = os.getenv(hook.name)
        elif with_loaded or hook.when is not When.LOADED:
            state[name] = READERS[name]()
    return state
