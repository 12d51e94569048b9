"""Checks that groupfit and a peer computed the same result."""

import numpy as np
import polars as pl

import groupfit


def assert_agrees(groupfit_result: groupfit.Result, peer_result: pl.DataFrame) -> None:
    """Assert that the last slope and its standard error agree, in groups large enough for the peer's accuracy."""
    if "beta" in peer_result.columns:
        term = groupfit_result.summary["model"]["x"][-1]
        peer_result = peer_result.filter(features=term)
        peer_result = peer_result.select(
            slope="beta", slope_se=peer_result.columns[peer_result.columns.index("beta") + 1]
        )
        groupfit_terms = groupfit_result.terms.filter(term=term).select(
            slope="estimate", slope_se="se", n=groupfit_result.fits["n"]
        )
    else:
        groupfit_terms = groupfit_result.fits
    large = (groupfit_terms["n"] > 4).to_numpy()
    assert len(groupfit_terms) == len(peer_result) and large.mean() > 0.9
    for column in ("slope", "slope_se"):
        np.testing.assert_allclose(
            groupfit_terms[column].to_numpy()[large], peer_result[column].to_numpy()[large], rtol=1e-6, atol=1e-8
        )
