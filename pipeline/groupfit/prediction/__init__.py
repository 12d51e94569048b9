"""Predict new rows from the fits of a stored result."""
