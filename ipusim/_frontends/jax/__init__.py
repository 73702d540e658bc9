"""The JAX front end: `jit`, `pmap` and `Trainer`."""
