"""Benchmarks. `python -m bench --help` prints the options.

The folders mirror the library's, and a job is in the file named after the code that it times. A new file is found by
itself. A folder's `sides.py` builds what its jobs share.
"""
