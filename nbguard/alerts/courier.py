"""Carry the messages for one address, in threads of its own, so that a slow service holds up no other."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Callable

from nbguard.alerts import ntfy, services, switch
from nbguard.alerts.addresses import Address
from nbguard.alerts.message import Message
from nbguard.alerts.services import Undelivered
from nbguard.alerts.switch import Activity, Switch

PAUSES_S = (2.0, 6.0)  # between the tries
_LOOK_EVERY_S = 0.5


class Courier:
    def __init__(self, address: Address, name: str, complain: Callable[[str], None]) -> None:
        """`name` tells this kernel's delayed message from any other. `complain` takes a notice."""
        self._address = address
        self._complain = complain
        self._plugin = services.load(address)
        self._queue: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._death_is_untold = False
        # What the kernel is doing, and the words for the delayed message. The sender keeps this up to date.
        self.outlook: tuple[Activity, Message | None] = Activity(), None
        self._carrier = threading.Thread(target=self._carry, daemon=True)
        self._carrier.start()
        self._threads = [self._carrier]
        if self._plugin is None:
            complain(
                f"nbguard cannot send alerts to {address.masked}, because apprise does not understand "
                "that address. Run %nbguard notify to see your addresses."
            )
        elif services.is_ntfy(self._plugin):
            delayed = ntfy.DelayedMessage(self._plugin, name)
            keeper = threading.Thread(target=self._keep_switch, args=(delayed,), daemon=True)
            keeper.start()
            self._threads.append(keeper)

    def send(self, message: Message) -> None:
        if self._plugin is None:
            return
        if message.event == "died":
            self._death_is_untold = True
        self._queue.put(message)

    def close(self) -> None:
        """Send what is waiting, withdraw the delayed message, and end the threads. This does not wait."""
        self._queue.put(None)
        self._closed.set()

    @property
    def is_done(self) -> bool:
        return not any(thread.is_alive() for thread in self._threads)

    def _carry(self) -> None:
        while message := self._queue.get():
            self._deliver(message)

    def _deliver(self, message: Message) -> None:
        try:
            _with_retries(lambda: services.send(self._plugin, message))
        except Undelivered as error:
            self._complain(
                f"nbguard could not send an alert to {self._address.masked}. To try that address, run "
                f'%nbguard notify test. (The alert was "{message.title}", and {error}.)'
            )
            return
        if message.event == "died":
            self._death_is_untold = False

    def _keep_switch(self, delayed: ntfy.DelayedMessage) -> None:
        state = Switch()
        was_accepted = False
        while not self._closed.wait(_LOOK_EVERY_S):
            activity, message = self.outlook
            step = state.next_step(time.time(), activity)
            if step is None or message is None:
                continue
            try:
                if step == "post":
                    delayed.post(message, switch.DELAY_S)
                else:
                    delayed.withdraw()
            except Undelivered as error:
                if isinstance(error, ntfy.Unsupported) and not was_accepted:
                    return
                state.note(step, time.time(), worked=False)
            else:
                was_accepted = True
                state.note(step, time.time(), worked=True)
        if self._death_is_untold:
            self._carrier.join()
        # If the death could not be told, the delayed message is the only word that the user will get.
        if state.is_set and not self._death_is_untold:
            with contextlib.suppress(Undelivered):
                _with_retries(delayed.withdraw)


def _with_retries(request: Callable[[], None]) -> None:
    for pause in PAUSES_S:
        try:
            request()
        except Undelivered:
            time.sleep(pause)
        else:
            return
    request()
