"""The output of `plot`, read back from the rendered chart and compared with statsmodels."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
import vl_convert
from scipy import stats

import groupfit

FAMILIES = {"poisson": sm.families.Poisson(), "binomial": sm.families.Binomial(), "gaussian": sm.families.Gaussian()}


@pytest.fixture
def rows():
    rng, n = np.random.default_rng(0), 300
    x, z, days, store = rng.normal(3, 1, n), rng.normal(size=n), rng.integers(1, 8, n), rng.integers(0, 12, n)
    columns = {
        "gaussian": 2 * x + store / 3 * x + rng.normal(size=n),
        "poisson": rng.poisson(days * np.exp(2 - 0.6 * x + store / 10)),
        "binomial": (rng.random(n) < 1 / (1 + np.exp(3 - x - z / 2))).astype(int),
    }
    others = {"x": x, "z": z, "days": days, "store": store, "w": rng.uniform(0.5, 3, n), "cost": x + rng.normal(size=n)}
    return pl.DataFrame(columns | others)


def render_plot(result):
    """Return a getter of marks in data units, the points, and the axis titles. The points calibrate the scales."""
    spec = result.plot().to_dict()
    scene = vl_convert.vegalite_to_scenegraph(spec)["scenegraph"]["items"][0]["items"]
    layers = {mark["name"].removesuffix("_marks"): mark["items"] for mark in scene if mark["role"] == "mark"}
    points = pl.DataFrame(spec["datasets"]["points"]).filter(~pl.col("held_out"))
    scales = {axis: np.polyfit([item[axis] for item in layers["observed"]], points[axis], 1) for axis in "xy"}

    def get_values(layer, channel):
        return np.polyval(scales[channel[0]], [item[channel] for item in layers[layer]])

    titles = [spec["layer"][0]["encoding"][axis]["axis"]["title"] for axis in "xy"]
    return get_values, points, titles


def build_glm(rows, family, design, **options):
    return sm.GLM(rows[family].to_numpy(), design, FAMILIES[family], **options)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("se_type", ["classical", "cluster"])
def test_curve_and_band_match_statsmodels(rows, family, se_type):
    options = {"cluster_by": "store"} if se_type == "cluster" else {"se": "classical"}
    get_values, points, _ = render_plot(groupfit.fit(rows, x="x", y=family, family=family, weights="w", **options))
    model = build_glm(rows, family, sm.add_constant(rows["x"].to_numpy()), var_weights=rows["w"].to_numpy())
    fit, critical = model.fit(tol=1e-12), stats.t.ppf(0.975, 298) if family == "gaussian" else stats.norm.ppf(0.975)
    covariance = fit.cov_params()
    if se_type == "cluster":
        scores = model.score_obs(fit.params, scale=1)
        sums = np.array([scores[rows["store"].to_numpy() == store].sum(axis=0) for store in range(12)])
        bread = fit.normalized_cov_params
        covariance, critical = bread @ sums.T @ sums @ bread * 12 / 11 * 299 / 298, stats.t.ppf(0.975, 11)
    grid = sm.add_constant(get_values("fitted", "x"))
    eta, margin = grid @ fit.params, critical * np.sqrt((grid @ covariance * grid).sum(axis=1))
    mean = model.family.link.inverse
    assert grid[[0, -1], 1] == pytest.approx([rows["x"].min(), rows["x"].max()])
    assert get_values("fitted", "y") == pytest.approx(mean(eta), rel=1e-5)
    assert get_values("band", "y") == pytest.approx(mean(eta - margin), rel=1e-5)
    assert get_values("band", "y2") == pytest.approx(mean(eta + margin), rel=1e-5)
    assert points.sort("x")["fitted"].to_numpy() == pytest.approx(fit.mu[rows["x"].arg_sort()])


def test_robust_band_is_drawn_for_poisson_but_not_for_least_squares(rows):
    get_values, _, _ = render_plot(groupfit.fit(rows, x="x", y="poisson", family="poisson"))
    fit = build_glm(rows, "poisson", sm.add_constant(rows["x"].to_numpy())).fit(cov_type="HC0")
    grid = sm.add_constant(get_values("band", "x"))
    margin = stats.norm.ppf(0.975) * np.sqrt((grid @ fit.cov_params() * grid).sum(axis=1) * 300 / 298)
    assert get_values("band", "y2") == pytest.approx(np.exp(grid @ fit.params + margin), rel=1e-5)
    get_values, _, _ = render_plot(groupfit.fit(rows, x="x", y="gaussian", se="hc1"))
    assert len(get_values("band", "x")) == 0


def test_log_offset_plots_counts_as_rates(rows):
    get_values, points, titles = render_plot(
        groupfit.fit(rows, x="x", y="poisson", family="poisson", offset="ln(days)")
    )
    fit = build_glm(rows, "poisson", sm.add_constant(rows["x"].to_numpy()), exposure=rows["days"].to_numpy()).fit()
    assert titles == ["x", "poisson per days"]
    assert points.sort("x")["y"].to_numpy() == pytest.approx(
        rows.sort("x").select(pl.col("poisson") / pl.col("days")).to_series()
    )
    assert get_values("fitted", "y") == pytest.approx(
        np.exp(sm.add_constant(get_values("fitted", "x")) @ fit.params), rel=1e-5
    )
    assert points.filter("is_influential")["x"].item() == rows["x"][int(fit.get_influence().cooks_distance[0].argmax())]


def test_effects_are_divided_out_of_counts(rows):
    options = {"family": "poisson", "offset": "ln(days)", "absorb": "store", "se": "classical"}
    get_values, points, _ = render_plot(groupfit.fit(rows, x="x", y="poisson", **options))
    design = np.column_stack([rows["x"], rows["store"].to_dummies()])
    fit = build_glm(rows, "poisson", design, exposure=rows["days"].to_numpy()).fit(tol=1e-12)
    x = get_values("fitted", "x")
    ends = np.exp(np.outer(fit.conf_int()[0], x))
    assert get_values("fitted", "y") == pytest.approx(np.exp(fit.params[0] * x), rel=1e-5)
    assert get_values("band", "y2") == pytest.approx(ends.max(axis=0), rel=1e-5)
    assert np.sort(points["y"] / points["fitted"]) == pytest.approx(np.sort(rows["poisson"].to_numpy() / fit.mu))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("binomial", {"x": "x", "offset": "z"}),
        ("binomial", {"x": "x", "absorb": "store"}),
        ("poisson", {"x": ["x", "z"]}),
    ],
    ids=str,
)
def test_other_curves_are_drawn_against_the_linear_predictor(rows, family, options):
    get_values, points, titles = render_plot(groupfit.fit(rows, y=family, family=family, **options))
    constants = rows["store"].to_dummies() if "absorb" in options else np.ones(300)
    offset = rows["z"].to_numpy() if "offset" in options else None
    fit = build_glm(rows, family, np.column_stack([rows.select(options["x"]), constants]), offset=offset).fit(tol=1e-12)
    link = fit.family.link
    assert titles == ["linear predictor", family]
    assert points["x"].sort().to_numpy() == pytest.approx(np.sort(link(fit.mu)), abs=1e-6)
    assert get_values("fitted", "y") == pytest.approx(link.inverse(get_values("fitted", "x")), rel=1e-5)


def test_every_row_is_plotted_regardless_of_its_count():
    grouped_rows = pl.DataFrame({"x": [1, 2, 3, 4], "share": [0.1, 0.3, 0.5, 0.5], "trials": [10**7, 10**6, 10, 2]})
    get_values, points, _ = render_plot(
        groupfit.fit(grouped_rows, x="x", y="share", family="binomial", counts="trials")
    )
    weights = grouped_rows["trials"].to_numpy()
    fit = sm.GLM(
        grouped_rows["share"].to_numpy(), sm.add_constant([1, 2, 3, 4]), FAMILIES["binomial"], var_weights=weights
    )
    assert sorted(points["x"]) == [1, 2, 3, 4]
    assert get_values("fitted", "y") == pytest.approx(
        fit.fit().predict(sm.add_constant(get_values("fitted", "x"))), rel=1e-5
    )


def test_instruments_give_the_structural_line(rows):
    get_values, points, titles = render_plot(groupfit.fit(rows, formula="gaussian ~ 1 | x ~ cost"))
    x, y, cost = (rows[name].to_numpy() for name in ("x", "gaussian", "cost"))
    slope = np.cov(cost, y)[0, 1] / np.cov(cost, x)[0, 1]
    assert titles == ["x", "gaussian"]
    assert get_values("fitted", "y") == pytest.approx(y.mean() + slope * (get_values("fitted", "x") - x.mean()))
    assert points.filter("is_influential")["x"].item() == x[np.abs(y - y.mean() - slope * (x - x.mean())).argmax()]


def test_held_out_rows_have_their_own_layer(rows):
    get_values, points, _ = render_plot(groupfit.fit(rows, x="x", y="gaussian", holdout="x > 4"))
    assert np.sort(get_values("held_out", "x")) == pytest.approx(rows["x"].filter(rows["x"] > 4).sort())
    assert (points["x"].max() <= 4, points["is_influential"].sum()) == (True, 1)


def test_empty_chart_logs_a_warning(rows, caplog):
    groupfit.fit(rows, x=["x", "z"], y="gaussian", out="out")
    assert groupfit.load("out").plot().to_dict()["datasets"]["points"] == []
    assert "The chart is empty" in caplog.text
