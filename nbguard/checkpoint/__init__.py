"""Keep a copy of the training state, and go on from it.

A cell's training is a series of *stages*: the outermost loops that train. Each is matched with a saved run
when it begins, and has copies of its own.

state/      what the training has changed
identity/   which saved run this is
position/   where the training is in its loops
storage/    the files
trainers/   Lightning and the Hugging Face Trainer, which have checkpoints of their own

keeper      one cell's checkpoints, from its start to its end
loops       its running loops, which rewritten code reports to
context     what its stages share
lineage     the run that they belong to
matching    choose the saved run, or say why there is none
stage       one stage while it runs
unreached   a training whose loop cannot be followed
saver       from a stage's state to a copy on disk
resumption  from a copy back to a stage's state
rewind      before that, back to the values that the saved run began with
format1     the same from a copy in format 1
loss_check  compare a resumed run's losses with the recorded ones
caveats     why a resume may not be exact
status      what the card says
"""
