"""The driver: turns options into a list of passes, and a program into something that runs."""
