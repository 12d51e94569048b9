"""Inference of each column's type, and of the format of its numbers and dates, across all files of a source."""
