"""Seeded panels, and statsmodels' reference fits of them with dummy variables."""

import numpy as np
import polars as pl
import statsmodels.api as sm
from scipy.linalg import qr


def make_panel(seed, rows=900, groups=3):
    """Return an unbalanced panel, with cells of one row and of many, gaps, and a level that only one group has."""
    rng = np.random.default_rng(seed)
    g, firm, year, kind = (rng.integers(0, count, rows) for count in (groups, 14, 9, 3))
    x, z = rng.normal(size=rows) + firm / 5, rng.normal(5, 2, rows) + np.sin(year)
    y = 2 * x - z + firm + np.cos(year) * 3 + kind + rng.normal(size=rows) * (1 + abs(x))
    data = {"g": g, "firm": firm, "year": year + 2000, "x": x, "z": z, "y": y, "w": rng.uniform(0.3, 4, rows)}
    return pl.DataFrame(data).with_columns(
        firm=pl.when(pl.Series(rng.random(rows) > 0.02)).then(pl.format("f{}", "firm")),
        kind=pl.Series(np.array(list("abcd"))[kind + (g == 1)]),
        region=pl.Series(firm // 3),
        v=pl.when(pl.Series(rng.random(rows) > 0.1)).then(pl.col("y") * pl.col("z")),
    )


def make_dummies(column):
    return {f"{column.name}={level}": (column == level).to_numpy() * 1.0 for level in column.unique().sort()[1:]}


def select_independent_columns(columns):
    """Return a maximal subset of `columns` that has full rank together with an intercept, by pivoted QR."""
    if not columns:
        return {}
    matrix = np.column_stack(list(columns.values()))
    centered = matrix - matrix.mean(axis=0)
    _, pivots = qr(centered, mode="r", pivoting=True)
    independent = set(pivots[: np.linalg.matrix_rank(centered, rtol=1e-10)])
    return {name: values for index, (name, values) in enumerate(columns.items()) if index in independent}


def compute_expected_df(design, nominal_df, units=None, weights=1.0, contrasts=None, lags=0):
    """Return the df of each coefficient, or of each row of `contrasts`. `units` has each row's cluster or time."""
    influence = np.linalg.pinv(design * np.sqrt(np.reshape(weights, (-1, 1))))
    squares = np.square(influence if contrasts is None else np.asarray(contrasts) @ influence)
    if units is not None:
        squares = squares @ (units.to_numpy()[:, None] == units.unique().sort().to_numpy())
    leverages, index = squares / squares.sum(axis=1, keepdims=True), np.arange(squares.shape[1])
    bartlett_weights = np.maximum(1 - np.abs(index - index[:, None]) / (lags + 1), 0)
    count, unit_count = 1 / (leverages @ bartlett_weights * leverages).sum(axis=1), len(index) / (lags + 1)
    threshold = min(20, max(unit_count / 2, 0.75 * (unit_count if np.isinf(nominal_df) else min(unit_count, 3))))
    reduced_df = np.where(count < 2 - 1e-9, np.nan, np.minimum(count - 1, nominal_df))
    return np.where(count < threshold - 1e-9, reduced_df, nominal_df)


def fit_with_dummies(
    rows, y, x=(), absorb=(), cluster_by=(), se="classical", weights=None, time=None, lags=None, no_intercept=False
):
    """Return statsmodels' fit of one group, its usable rows, and its terms as (term, estimate, se, df of t)."""
    required_columns = [y, *absorb, *cluster_by, *(term[2:-1] for term in x if term.startswith("C("))]
    rows = rows.drop_nulls(required_columns)
    columns = {} if no_intercept else {"intercept": np.ones(len(rows))}
    for term in x:
        columns |= make_dummies(rows[term[2:-1]]) if term.startswith("C(") else {term: rows[term].to_numpy()}
    reported_terms, w = list(columns)[bool(absorb) :], rows[weights].to_numpy() if weights else np.ones(len(rows))
    parameters, effect_dummies = len(columns), {}
    for effect in absorb:
        effect_dummies |= make_dummies(rows[effect])
        is_nested = any(rows.select(effect, c=cluster).n_unique() == rows[effect].n_unique() for cluster in cluster_by)
        parameters += 0 if is_nested else rows[effect].n_unique() - 1
    # Nested or disconnected effects have singular dummies, whose pseudo-inverse depends on rounding errors.
    columns |= select_independent_columns(effect_dummies)
    model = sm.WLS(rows[y].to_numpy(), np.column_stack(list(columns.values())), w)
    fit, n = model.fit(), len(rows)
    standard_errors, df, column_index = fit.bse, fit.df_resid, {name: index for index, name in enumerate(columns)}
    if cluster_by:
        codes = np.column_stack([rows[cluster].rank("dense").to_numpy().astype(int) for cluster in cluster_by])
        count = codes.max(axis=0).min()
        uncorrected = model.fit(
            cov_type="cluster", cov_kwds={"groups": codes.squeeze(), "use_correction": False}
        ).cov_params()
        uncorrected = uncorrected[np.ix_(*[[column_index[name] for name in reported_terms]] * 2)]
        values, vectors = np.linalg.eigh(uncorrected)
        variances = vectors**2 @ np.maximum(values, 0) if cluster_by[1:] else np.diag(uncorrected)
        standard_errors = dict(
            zip(map(column_index.get, reported_terms), np.sqrt(variances * count / (count - 1)), strict=True)
        )
        standard_errors, df = (
            {j: standard_error * np.sqrt((n - 1) / (n - parameters)) for j, standard_error in standard_errors.items()},
            count - 1,
        )
    elif se == "newey-west":
        times = rows[time].rank("dense").to_numpy().astype(int) - 1
        lags = int(4 * ((times.max() + 1) / 100) ** (2 / 9)) if lags is None else lags
        uncorrected = model.fit(
            cov_type="hac-groupsum", cov_kwds={"time": times, "maxlags": lags, "use_correction": False}
        )
        standard_errors, df = uncorrected.bse * np.sqrt(n / (n - parameters)), min(n - parameters, times.max())
    elif se != "classical":
        standard_errors = model.fit(cov_type=se.upper()).bse
    if cluster_by:
        dimensions = [{"units": rows[cluster]} for cluster in cluster_by]
    elif se == "newey-west":
        dimensions = [{"units": rows[time]}, {"units": rows[time], "lags": lags}]
    else:
        dimensions = [] if se == "classical" else [{}]
    term_df = np.min(
        [np.full(len(columns), df), *(compute_expected_df(model.exog, df, weights=w, **units) for units in dimensions)],
        axis=0,
    )
    terms = [
        (name, fit.params[j], np.nan if np.isnan(term_df[j]) else standard_errors[j], term_df[j])
        for name, j in zip(reported_terms, map(column_index.get, reported_terms), strict=True)
    ]
    return fit, rows, terms


def assert_matches_dummy_regression(result, data, y, **model):
    from scipy.stats import t

    expected, summaries = [], []
    for rows in data.sort("g").partition_by("g"):
        for response in sorted(y):
            fit, used, terms = fit_with_dummies(rows, response, **model)
            expected += terms
            summaries.append((len(used), len(rows) - len(used), fit.ssr, fit.df_resid, fit.rsquared, fit.rsquared_adj))
    names, estimate, se, df = map(np.array, zip(*expected, strict=True))
    assert result.terms["term"].to_list() == list(names)
    expected_terms = np.column_stack([estimate, se, estimate + se * t.ppf(0.975, df)])
    np.testing.assert_allclose(result.terms.select("estimate", "se", "ci_high").to_numpy(), expected_terms, rtol=1e-8)
    actual = result.fits.select("n", "n_dropped", "sse", "df_resid", "r2", "adj_r2").to_numpy()
    np.testing.assert_allclose(actual, summaries, rtol=1e-8, atol=1e-12)


DESIGNS = {
    "mean": {},
    "one x": {"x": ["x"]},
    "origin": {"x": ["x", "z"], "no_intercept": True},
    "category": {"x": ["x", "C(kind)", "z"]},
    "two categories": {"x": ["C(year)", "x", "C(kind)"]},
    "only a category": {"x": ["C(kind)"]},
    "effect": {"x": ["x"], "absorb": ["firm"]},
    "effect and category": {"x": ["x", "C(kind)"], "absorb": ["firm"]},
    "two effects": {"x": ["x", "z"], "absorb": ["year", "firm"]},
    "three effects": {"x": ["x", "z"], "absorb": ["firm", "year", "kind"]},
}
SE_OPTIONS = {
    "classical": {},
    **{kind: {"se": kind} for kind in ("hc0", "hc1", "hc3")},
    "by firm": {"cluster_by": ["firm"]},
    "by region": {"cluster_by": ["region"]},
    "two ways": {"cluster_by": ["firm", "year"]},
    "newey-west": {"se": "newey-west", "time": "year"},
    "five lags": {"se": "newey-west", "time": "year", "lags": 5},
}
