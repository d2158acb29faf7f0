"""`%nbguard notify`: list, add, test and remove the addresses that alerts go to."""

from __future__ import annotations

import getpass

from IPython.core.error import StdinNotImplementedError, UsageError

from nbguard.alerts import commands
from nbguard.notebook import flags


def notify(line: str) -> str:
    """Carry out the command. An error has no traceback, which could show the address among its variables."""
    try:
        # While a cell runs, the kernel has put its own function there, which asks in the page.
        return commands.run(flags.words_of(line), "%nbguard", getpass.getpass)
    except commands.NotifyError as error:
        problem = str(error)
    except (KeyboardInterrupt, EOFError):
        problem = "Interrupted. To see which addresses are set, run %nbguard notify"
    except StdinNotImplementedError:
        problem = "This front end cannot ask for the address. Run nbguard notify add in a terminal."
    raise UsageError(problem)
