"""Inference: coefficient covariances, hypothesis tests and goodness of fit."""
