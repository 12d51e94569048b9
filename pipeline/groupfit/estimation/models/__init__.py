"""Solvers for the coefficients: least squares, two-stage least squares, and IRLS for GLMs."""
