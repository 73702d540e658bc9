"""Published measurements, rebuilt as ordinary programs. `benchmarks.accuracy` prints the errors."""
