"""The DVAE experiments. See `python -m benchmarks.dvae --help`."""
