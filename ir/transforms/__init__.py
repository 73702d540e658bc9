"""Rewrites of the IR, grouped by purpose. `ipusim._core.passes` puts them in order."""
