"""The JAX front end: traces a function and imports its jaxpr as a graph."""
