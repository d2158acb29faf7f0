"""From a failed step to the bad sample, with nothing but what the CPU still knows.

bounds    what the live embeddings and losses accept
child     a disposable process, which runs
scan      fetch the last few batches again, and hold each part against each bound
judge     which part feeds which layer, and so which sample broke it
"""
