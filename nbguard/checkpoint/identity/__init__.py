"""Which saved run this is, if any: told from what the training reads.

reads        the variables and objects that a loop can read
statements   what each statement binds, changes and uses
clock        values that are bound to differ in another kernel
provenance   the statements that have made each variable, to tell an edit from chance
inputs       those two and the baseline: all that a run is known by
leftovers    what an interrupted run has left in this kernel
compare      pair a saved run's objects with today's, and find where they differ
judge        what each difference means
verdict      those meanings, and whether the run resumes
loop_edits   the same for the loop's code, its length and the seed
fit          whether its copy can be loaded at all
wording      a difference in words
"""
