"""Send what a cell defines to a spawned pool or Process, so that it behaves as a forked one would.

A Process gets all that it needs in its one pickle. A pool has many workers, and nobody knows which will
take a task. So the kernel packs each function once, and a worker fetches what it lacks:

    first task of f ──► parcel 0: f, with a copy of its globals ──► server ──► each worker, once
                        parcel 1: its view, which says what each of its globals was bound to
    every task of f ──► tickets for 0 and 1

One pickler packs all of a pool's parcels, so an object is copied once, and aliases of it stay aliases.
"""
