"""The tests and timings that need a GPU."""
