"""Passes for the copy of a program that XLA runs. No prediction sees what they do."""
