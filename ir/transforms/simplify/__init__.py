"""Passes that leave a program plainer, or in the form that an IPU can run."""
