"""Response families and their link functions. To add a family, add one record to `FAMILIES` in definitions.py.

The command line reads these records for --help, so numpy and scipy are imported lazily.
"""
