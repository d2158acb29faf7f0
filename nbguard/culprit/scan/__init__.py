"""`%nbguard scan`: load every sample of a dataset in worker processes, and list the bad ones."""
