"""What the training has changed: find it, copy it, and put it back.

nodes       how an object is described: a node, and the values in it
atoms       values that have no identity, such as a path or a dtype
kinds       which kind of node an object is
class_cache answers that depend on a class alone
contents    read and replace what a container or an object holds
functions   describe a function
tensors     a tensor's or an array's layout, bytes and fingerprint
converters  random generators, tables and others that are kept in a plain form
digests     the fingerprint of a long container
scopes      where the walk begins: the namespace, running functions and the random generators
walk        from those scopes to a graph of nodes
baseline    that graph when a loop begins
changes     what differs from it now
paths       what the user calls an object
views       tensors that share memory
secrets     strings that must not reach a file
strings     today's strings by their hash
partners    today's objects that stand for a saved run's
building    classes, code and empty objects
making      find or make the object for each node
restore     put the changes back, in place
"""
