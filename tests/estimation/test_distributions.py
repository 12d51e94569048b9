import numpy as np
import pytest
from scipy import stats

from groupfit.estimation.inference.distributions import StudentT


@pytest.mark.parametrize("df", [1, 2, 3, 8, 30, 250, 10_000, 10**9])
def test_interpolated_p_values_agree_with_scipy(df):
    rng = np.random.default_rng(df)
    t = np.concatenate(
        [rng.normal(size=20_000) * 10 ** rng.uniform(-4, 4, 20_000), [0, np.inf, -np.inf, np.nan, 1e200]]
    )
    dfs = rng.choice([df, df + 1, 0, np.nan, 77], len(t), p=[0.6, 0.2, 0.1, 0.09, 0.01])
    student = StudentT(dfs)
    np.testing.assert_allclose(student.compute_p_value(t), 2 * stats.t.sf(np.abs(t), dfs), rtol=1e-11)
    np.testing.assert_allclose(student.compute_critical_value(0.99), stats.t.ppf(0.995, dfs), rtol=1e-12)
