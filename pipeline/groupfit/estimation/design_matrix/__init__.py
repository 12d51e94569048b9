"""Construction of each fit's design matrix from its cells, and its reduction to a triangular factor.

All fits of a batch are processed together. The last axis of an array indexes the fits, their cells or their levels, so
`u[i, j]` is one entry of every fit's matrix.
"""
