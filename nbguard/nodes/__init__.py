"""Ranks on several machines tell each other how they are, through the store that their job already runs.

    watchdog ── offers its status ──► link's thread ── set ──►  the job's TCPStore
        ▲                                   │                          │
        └──────── remote ranks ◄──────── roster ◄──── multi_get ───────┘   (only in a rank that reads)

Only the link's threads call the store, on connections of their own. Nothing here imports torch.
"""
