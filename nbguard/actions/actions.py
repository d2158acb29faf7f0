"""Every action. What is recovered from must not stop the cell, so the order matters."""

from nbguard.actions.action import Action
from nbguard.actions.alert import Alert
from nbguard.actions.checkpoint import KeepCheckpoints
from nbguard.actions.commands import Commands
from nbguard.actions.interrupted import CaughtInterrupt
from nbguard.actions.limits import Limits
from nbguard.actions.recover import Recover, RetireWorkers
from nbguard.actions.save import OfferSave
from nbguard.actions.share import ShareStatus
from nbguard.actions.stop import Stop

ACTIONS: list[type[Action]] = [
    Commands,
    KeepCheckpoints,
    Recover,
    CaughtInterrupt,
    Stop,
    OfferSave,
    Limits,
    RetireWorkers,
    Alert,
    ShareStatus,
]
