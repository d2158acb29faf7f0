"""Alerts: messages to a phone, a chat or a mailbox about a cell that nobody is watching.

    kernel ──pipe──► sender ──► a courier for each address ──► apprise ──► the service
      ▲                │ ▲                  │
      │                │ └── flight record  ▼
      └────────────────┴────────────── a notice, if a message cannot be sent

The *sender* is a process that outlives the kernel, as the companion does. It is started by the first guard
that finds an address. The kernel's side is `actions/alert.py`, and the sender's is `outside/alert_sender.py`.
Only the sender imports apprise, so no service can hold up the training, and no logger of the user's can
see an address.
"""
