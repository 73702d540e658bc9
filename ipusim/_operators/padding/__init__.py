"""Tensors whose size depends on the data, held at its upper bound.

`values` has the two kinds of value that say so, and `follow` takes them through a node, by a rule
from one of the other modules. A node without a rule is refused, so padding is never taken for data.
"""
