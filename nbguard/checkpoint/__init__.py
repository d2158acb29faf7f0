"""Keep a copy of the training state, and go on from it.

rewrite   which loops train, and the calls that are put round them
hook      where those calls go
loops     the position in those loops, and the way back to one
state     what is kept: models and their like, variables, and random states
values    those as JSON and tensors
files     one copy on disk
runs      the folders, and which run belongs to which cell
keeper    when a copy is taken, and what the card says of it
"""
