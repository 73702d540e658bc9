"""The IPU's arithmetic: rounding, overflow, half partials and traps."""
