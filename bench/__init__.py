"""Benchmarks. `python -m bench --help` prints the options; each `bench_*.py` holds the jobs of one feature."""
