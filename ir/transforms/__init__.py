"""Rewrites of the IR, one file a transform."""
