"""Which saved run this is, if any: told from what the training reads.

reads        the variables and objects that a loop can read
provenance   the statements that have made each variable, to tell an edit from chance
inputs       those two and the baseline: all that a run is known by
leftovers    what an interrupted run has left in this kernel
compare      pair a saved run's objects with today's, and find where they differ
judge        what each difference means, and whether the run resumes
"""
