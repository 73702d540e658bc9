"""Passes that make a whole step of one micro-batch: gradients, updates and the main loops."""
