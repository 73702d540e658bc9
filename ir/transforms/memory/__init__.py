"""Passes that make a program fit the memory of its tiles."""
