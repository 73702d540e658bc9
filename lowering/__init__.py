"""Two readings of a prepared program: `tiles` costs it and `xla` runs it. Not public API."""
