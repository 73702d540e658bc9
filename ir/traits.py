"""What generic code may assume of an op. Each kind declares its traits where it is defined."""

import enum


class Trait(enum.StrEnum):
    # How it treats data. A kind has at most one of these.
    ELEMENTWISE = enum.auto()  # operands are scalars, or of one rank with axes of 1 stretched
    VIEW = enum.auto()  # only re-indexes its one operand, and so needs no memory of its own
    MOVEMENT = enum.auto()  # copies elements
    COMPUTE = enum.auto()  # a library call, which the IPU plans whole
    EXCHANGE = enum.auto()  # moves data off a set of tiles
    COLLECTIVE = enum.auto()  # every replica takes part
    MARKER = enum.auto()  # a request that a pass replaces; it cannot run

    HOLDS_GRAPHS = enum.auto()
    EFFECT = enum.auto()  # touches something besides its operands and results
    RANDOM = enum.auto()  # draws random bits, from a key or a seed among its operands
    ARITHMETIC = enum.auto()  # makes new values, which may round, and does not just pick old ones
    PRODUCT = enum.auto()  # runs on the matrix unit, and keeps partial sums
    LOOKUP = enum.auto()  # its second operand holds indices into a table
    UNCHANGED = enum.auto()  # each result equals the operand in its position
