"""Discovery of a source's files: on disk, on S3, in a Delta log or on standard input."""
