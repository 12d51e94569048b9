"""Scans of a source: batches of files, read with one unified schema, as a SQL relation of the model's terms."""
