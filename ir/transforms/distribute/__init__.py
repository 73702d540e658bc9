"""Passes that spread a program over IPUs, tile sets and replicas."""
