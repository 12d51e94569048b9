"""Estimation of models from the sufficient statistics of cells.

The entry point is `Estimator.fit_batch`, whose FitBatch is all that later stages read. The last axis of every array
indexes the fits of a batch. NaN means undefined.
"""
