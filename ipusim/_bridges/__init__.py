"""What lets Graphcore's Python libraries be imported with no compiler, no MPI and a new Python.

The libraries' files stay as they are. `finder` steps in as modules are imported, and `repairs`
says what it does for each.
"""
