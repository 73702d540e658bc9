"""Emulates the programs of a script that never calls ipusim.

`backend` gives JAX devices named "ipu", `hook` catches each program as JAX lowers it, and
`programs` turns one into the IR and back.
"""
