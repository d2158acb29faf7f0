"""`nbguard run`: execute a notebook with no browser, and start it again after a death or a hang.

command     the options, and the exit code
job         the whole run: one attempt after another
attempt     one pass over the notebook, in one kernel
orders      the time limit, Ctrl-C and SIGTERM
outcome     how an attempt has ended
retries     whether an attempt got further, and whether to make another
kernel      the kernel's process, and its flight record
family      every process that the kernels have started
client      nbclient, with the outputs that are worth keeping
outputs     keep a cell's outputs small
document    the output notebook, with a note on each retry
files       read the input, and write the output
terminal    the progress
"""
