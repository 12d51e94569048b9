"""Absorption of fixed effects from the design matrix."""
