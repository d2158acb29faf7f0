"""Where the training is in its loops, and the way back to there.

plan       which functions may train, and the swap of their code for the time of a cell
rewrite    the calls that are put round a loop that may train
sites      what is known of one such loop from its source
hook       where those calls go
levels     one running loop, and one as a copy has it
iterators  what is inside the iterator of a running loop
"""
