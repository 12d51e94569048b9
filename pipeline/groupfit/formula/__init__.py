"""Parsing of R model formulas, regressors and hypotheses."""
