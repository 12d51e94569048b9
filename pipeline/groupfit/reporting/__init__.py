"""Presentation of a result as text, as a chart, or as a self-contained HTML report."""
