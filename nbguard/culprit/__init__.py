"""From a failed step to the bad sample, with nothing but what the CPU still knows.

layers     which models the failing code uses, and what the user calls them
bounds     what their embeddings and losses accept
argument   on a CPU, the tensor that the failing call was given
child      a disposable process, cut off from the kernel's connections, which runs
samples    fetching samples again, and either
matching   on a CPU: which part of which batch is that argument (`alignment`), or
bounds_check  on a GPU: each part against each bound, for
judge      which part feeds which layer, and so which sample broke it
"""
