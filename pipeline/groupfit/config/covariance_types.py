"""The covariance estimators that --se selects."""

from typing import Literal, NamedTuple


class CovarianceType(NamedTuple):
    """The parameters of a covariance estimator."""

    score_unit: Literal["rows", "clusters", "times"] | None = None  # scores are summed per unit, then squared
    leverage_exponent: float = 0  # each residual is divided by this power of 1 − its leverage
    has_df_correction: bool = False  # the variance is multiplied by n / (n − K)


COVARIANCE_TYPES = {
    "classical": CovarianceType(),
    "hc0": CovarianceType("rows"),
    "hc1": CovarianceType("rows", has_df_correction=True),
    "hc2": CovarianceType("rows", leverage_exponent=0.5),
    "hc3": CovarianceType("rows", leverage_exponent=1),
    "cluster": CovarianceType("clusters"),
    "newey-west": CovarianceType("times"),
}
# Newey and West's (1994) lag rule, as SQL that both the estimator and the views evaluate.
DEFAULT_LAGS_SQL = "floor(4 * pow(n_times::DOUBLE / 100, 2::DOUBLE / 9))"
MAX_LAGS = 10**9  # the views add 1 to it as a 32-bit integer
