"""The little of PopART's internals that programs name."""
