"""Reference levels, interactions, Wald tests and instruments. against_r/ also checks their estimates."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import groupfit
from oracle import assert_same_fits
from panels import make_panel


def make_market_data(seed, rows=800, strength=1.0):
    rng = np.random.default_rng(seed)
    cost, tax, shock, noise, w = rng.normal(size=(5, rows))
    g, store = rng.integers(0, 2, rows), rng.integers(0, 8, rows)
    price, rival = strength * cost + 0.3 * w + shock + store / 4, tax + 0.5 * cost + rng.normal(size=rows)
    y = 2 - 1.5 * price + 0.4 * rival + w + 2 * shock + noise
    columns = {"cost": cost, "tax": tax, "w": w, "price": price, "rival": rival, "y": y}
    return pl.DataFrame({"g": g, "store": store} | columns)


def test_each_group_uses_its_first_level_without_a_ref():
    terms = groupfit.fit(make_panel(0), formula="y ~ C(kind)", by="g").terms.filter(pl.col("term") != "intercept")
    assert terms["g", "term", "relative_to"].rows()[:4] == [
        (0, "kind=b", "kind=a"),
        (0, "kind=c", "kind=a"),
        (1, "kind=c", "kind=b"),
        (1, "kind=d", "kind=b"),
    ]


def test_a_base_level_that_no_group_has_is_an_error():
    with pytest.raises(groupfit.DataError, match="No group has the level.*1977.*year=2001"):
        groupfit.fit(make_panel(0), formula="y ~ i(year, ref = 1977)", by="g")


def test_event_study_matches_differences_in_differences():
    rng = np.random.default_rng(1)
    unit, period = np.divmod(np.arange(240), 6)
    rows = pl.DataFrame({"unit": unit, "period": period - 3, "treated": unit % 2, "y": rng.normal(size=240) + unit})
    result = groupfit.fit(
        rows,
        formula="y ~ i(period, treated, ref = -1) | unit + period",
        test='before: "period=-3:treated" = 0, "period=-2:treated" = 0',
    )
    # In a balanced panel, each term is a difference in differences of means.
    differences = rows.pivot("treated", index="period", values="y", aggregate_function="mean").select(
        pl.col("1") - pl.col("0")
    )
    assert result.terms["term"].to_list() == [f"period={t}:treated" for t in (-3, -2, 0, 1, 2)]
    np.testing.assert_allclose(result.terms["estimate"], np.delete(differences["1"] - differences["1"][2], 2))
    table = rows.to_pandas()
    full, restricted = (
        smf.ols(
            f"y ~ C(unit) + C(period) + {' + '.join(f'I((period == {t}) * treated)' for t in periods)}", table
        ).fit()
        for periods in ((-3, -2, 0, 1, 2), (0, 1, 2))
    )
    assert result.tests["f", "p", "df"].row(0) == pytest.approx(full.compare_f_test(restricted))


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("se_type", ["classical", "hc0", "cluster"])
def test_wald_tests_match_statsmodels_for_each_covariance_type(family, se_type):
    rows = make_panel(2, groups=1).with_columns(y=pl.col("y").abs().round())
    tests = ["total: x + 2*z = 1", "both: x = z, intercept = 3", "kinds: C(kind)"]
    options = {"cluster_by": "year"} if se_type == "cluster" else {"se": se_type}
    result = groupfit.fit(rows, formula="y ~ x + z + C(kind)", family=family, test=tests, **options)
    design = np.column_stack([np.ones(len(rows)), rows["x", "z"], rows["kind"] == "b", rows["kind"] == "c"])
    kind = {"classical": "nonrobust", "hc0": "HC0"}.get(se_type, se_type)
    fit_options = {"cov_type": kind, "cov_kwds": {"groups": rows["year"].to_numpy()} if se_type == "cluster" else None}
    fit_options["use_t"] = family == "gaussian" or se_type == "cluster"
    y = rows["y"].to_numpy()
    fit = (
        sm.OLS(y, design).fit(**fit_options)
        if family == "gaussian"
        else sm.GLM(y, design, sm.families.Poisson()).fit(tol=1e-13, **fit_options)
    )
    constraints = {
        "total": ([[0, 1, 2, 0, 0]], [1]),
        "both": ([[0, 1, -1, 0, 0], [1, 0, 0, 0, 0]], [0, 3]),
        "kinds": (np.eye(5)[3:], [0, 0]),
    }
    for test in result.tests.iter_rows(named=True):
        matrix, values = map(np.array, constraints[test["test"]])
        wald = fit.wald_test((matrix, values), scalar=True)
        f = wald.statistic if fit_options["use_t"] else wald.statistic / len(values)
        assert (test["f"], test["p"], test["df"]) == pytest.approx((f, wald.pvalue, len(values)), rel=1e-6)
    total = result.tests.filter(test="total")["estimate", "ci_low", "ci_high"].row(0)
    single = fit.t_test([0, 1, 2, 0, 0])
    assert total == pytest.approx(np.r_[single.effect, single.conf_int()[0]] - 1, rel=1e-6)
    overall = fit.wald_test(np.eye(5)[1:], scalar=True)
    assert result.fits["f_p"].item() == pytest.approx(overall.pvalue, rel=1e-5)


def test_non_estimable_hypothesis_is_null():
    rows = make_panel(3).with_columns(twin=pl.when(g=0).then("x").otherwise("w"))
    tests = ["one: x = 0", "sum: x + twin = 0", 'level: "kind=d" = 0']
    test_table = groupfit.fit(rows, formula="y ~ x + twin + C(kind)", by="g", test=tests).tests
    defined_tests = test_table.filter(pl.col("p").is_not_null())["g", "test"].rows()
    assert sorted(defined_tests) == [(0, "sum"), (1, "level"), (1, "one"), (1, "sum"), (2, "one"), (2, "sum")]


@pytest.mark.parametrize("test", ["t: xx = 0", 't: "kind=z" = 0'])
def test_error_for_an_unknown_term_lists_the_terms(test):
    with pytest.raises(groupfit.GroupfitError, match='"x"'):
        groupfit.fit(make_panel(3), formula="y ~ x + C(kind)", test=test)


def test_added_hypothesis_rereads_no_file_and_is_visible_to_rules():
    make_panel(4).write_parquet("in.parquet")
    model = {"formula": "y ~ x + z | firm", "by": "g", "cluster_by": "firm", "out": "out"}
    groupfit.fit("in.parquet", **model)
    result = groupfit.fit("in.parquet", test="t: x = 2", **model)
    assert (result.summary["files_read"], len(result.tests)) == (0, 3)
    with pytest.raises(groupfit.GroupfitError, match="min\\(p\\)"):
        groupfit.fit("in.parquet", test="t: x = 9", require="SELECT min(p) > 0.01 FROM tests", **model)


def test_instruments_predict_by_the_structural_equation():
    rows = make_market_data(0)
    result = groupfit.fit(rows, formula="y ~ w | price + rival ~ cost + tax")
    x, z = (
        np.column_stack([np.ones(len(rows)), rows[names]]) for names in (["price", "rival", "w"], ["cost", "tax", "w"])
    )
    coefficients = np.linalg.solve(z.T @ x, z.T @ rows["y"].to_numpy())
    np.testing.assert_allclose(result.terms["estimate"], coefficients)
    predictions = groupfit.predict(result, rows.drop("cost", "tax"))
    np.testing.assert_allclose(predictions["predicted"], x @ coefficients)
    assert result.fits["sse"].item() == pytest.approx((predictions["residual"] ** 2).sum())


def test_conditional_f_detects_instruments_that_do_not_identify_both_terms():
    """Sanderson and Windmeijer (2016): each first stage is strong, but both rest on the same instrument."""
    rows = make_market_data(1).with_columns(rival=pl.col("rival") - pl.col("tax") + pl.col("cost"))
    fits = groupfit.fit(rows, formula="y ~ 1 | price + rival ~ cost + tax").fits
    z, statistics = sm.add_constant(rows["cost", "tax"].to_numpy()), []
    for term, other in (("price", "rival"), ("rival", "price")):
        x = sm.add_constant(rows[other].to_numpy())
        residual = rows[term].to_numpy() - x @ np.linalg.lstsq(z @ np.linalg.lstsq(z, x)[0], rows[term])[0]
        statistics.append(2 * sm.OLS(residual, z).fit().fvalue)  # 2 instruments, less 1 for the other term
    assert fits["status", "first_stage_f"].row(0) == ("weak_instrument", pytest.approx(min(statistics)))


def test_weak_instrument_is_flagged_and_excluded_from_pooling():
    rows = pl.concat(make_market_data(g, strength=0.02 if g == 2 else 1).with_columns(g=g) for g in range(3))
    result = groupfit.fit(rows, formula="y ~ w | store | price ~ cost", by="g")
    assert result.fits["status"].to_list() == ["ok", "ok", "weak_instrument"]
    assert (result.terms["estimate"].null_count(), result.pooled["groups"].to_list()) == (0, [2, 2])


def test_too_few_instruments_are_rejected():
    with pytest.raises(groupfit.UsageError, match="too few instruments"):
        groupfit.fit("absent", y="y", endogenous=["price", "rival"], instrument="cost")
    with pytest.raises(groupfit.UsageError, match="too few instruments"):  # only the source shows that cost is numeric
        groupfit.fit(make_market_data(0).with_columns(rival=1.0), formula="y ~ 1 | price + rival ~ cost")


@pytest.mark.parametrize(
    "model",
    [
        {"formula": "y ~ w | store | price ~ cost + tax", "cluster_by": "store", "test": "t: price = -1"},
        {"formula": "y ~ C(store, ref = 3) * price + w", "test": "t: C(store):price"},
    ],
    ids=str,
)
def test_incremental_run_and_rollup_match_a_single_run(model):
    rows = make_market_data(2)
    Path("in").mkdir()
    for file_index, file_rows in enumerate(rows.sort("store", descending=True).iter_slices(600)):
        file_rows.write_parquet(f"in/{file_index}.parquet")
        result = groupfit.fit("in", by="g", out="out", **model)
    assert result.summary["files_read"] == 1
    for actual, single_run in (
        (result, groupfit.fit(rows, by="g", **model)),
        (groupfit.rollup(result), groupfit.fit(rows, **model)),
    ):
        for table in ("fits", "terms", "tests"):
            assert_same_fits(getattr(actual, table), getattr(single_run, table))


def test_intercept_hypothesis_is_null_without_the_reference_level():
    rows = pl.DataFrame({"g": list("AAAABBBB"), "c": list("aabbbbcc"), "y": [1.0, 3, 4, 6, 4, 6, 8, 9]})
    tests = groupfit.fit(rows, formula="y ~ C(c, ref = 'a')", by="g", test="base: intercept = 0").tests
    assert tests["estimate"].to_list() == [pytest.approx(2), None]


@pytest.mark.parametrize(
    ("formula", "status"),
    [
        ("y ~ 1 | x + w ~ C(b)", "not_identified"),
        ("y ~ 1 | x ~ one", "not_identified"),
        ("y ~ w | x ~ one", "not_identified"),
        ("y ~ 1 | one ~ b", "constant_x"),
        ("y ~ one | x ~ b", "collinear"),
    ],
)
def test_a_term_without_an_instrument_leaves_no_estimates(formula, status):
    rng = np.random.default_rng(0)
    b, (x, w, y) = rng.integers(0, 2, 500), rng.normal(size=(3, 500))
    result = groupfit.fit(pl.DataFrame({"b": b, "x": x + 2 * b, "w": w + b, "y": y, "one": 1.0}), formula=formula)
    assert result.fits["status"].item() == status
    assert bool(result.terms["estimate"].count()) == (status == "collinear")
