"""Criterium's speed beside PyTorch and JAX. Run `python -m benchmarks --help`."""
