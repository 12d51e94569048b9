"""Storage of runs in a local directory or on S3: file I/O, the publishing transaction, and read access to runs."""
