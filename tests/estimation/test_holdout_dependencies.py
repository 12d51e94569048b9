"""Held-out rows that break a linear dependency of the fitted rows, compared with numpy on the rows."""

import numpy as np
import polars as pl
import pytest

import groupfit

MODEL = {"x": ["x", "z"], "y": "y", "by": "g", "holdout": "t >= 30"}
COLUMNS = ["holdout_n", "holdout_unscored", "holdout_bias", "holdout_rmse"]


def make_rows(violations, held_out_count=10, seed=0):
    """Return two groups in which z = 2·x, except that `violations` are added to z in each group's last rows."""
    rng, (g, t) = np.random.default_rng(seed), np.indices((2, 30 + held_out_count)).reshape(2, -1)
    violation = np.tile(np.pad(np.array(violations, float), (30 + held_out_count - len(violations), 0)), 2)
    x, w = rng.normal(size=len(t)), rng.integers(1, 5, len(t))
    y = x + rng.normal(size=len(t)) + 50 * violation
    return pl.DataFrame({"g": g, "t": t, "x": x, "z": 2 * x + violation, "w": w, "y": y, "violation": violation})


def compute_expected(rows, is_weighted=False):
    fitted, held_out = rows.filter(pl.col("t") < 30), rows.filter(pl.col("t") >= 30)
    scored = held_out.filter(violation=0)
    if scored.is_empty():
        return [0, len(held_out), np.nan, np.nan]
    line = np.polyfit(fitted["x"], fitted["y"], 1, w=fitted["w"].sqrt() if is_weighted else None)
    errors = scored["y"].to_numpy() - np.polyval(line, scored["x"].to_numpy())
    bias, mse = np.average([errors, errors**2], axis=1, weights=scored["w"] if is_weighted else None)
    return [len(scored), len(held_out) - len(scored), bias, np.sqrt(mse)]


def assert_matches_rows(result, groups, is_weighted=False):
    expected = [compute_expected(rows, is_weighted) for rows in groups]
    np.testing.assert_allclose(result.fits[COLUMNS], expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("violations", "held_out_count"), [((1, 1, 1, -1), 4), ((1, 1, 1, -1), 10), ((2, 2, -1), 10), ((1, -1), 10)]
)
@pytest.mark.parametrize("options", [{}, {"weights": "w"}, {"se": "hc1"}], ids=str)
def test_only_the_rows_that_break_a_dependency_are_unscored(violations, held_out_count, options):
    rows = make_rows(violations, held_out_count)
    result = groupfit.fit(rows.to_arrow().to_reader(), **MODEL, **options)
    assert_matches_rows(result, rows.partition_by("g"), "weights" in options)


def test_refresh_adds_the_x_keys_once_and_then_reuses_files(tmp_path):
    parts, source, out = (
        [make_rows(()), make_rows((2, 2, -1), seed=1), make_rows((), seed=2)],
        tmp_path / "in",
        tmp_path / "out",
    )
    source.mkdir()
    for index, (has_keys, files_read) in enumerate([(False, 1), (True, 2), (True, 1)]):
        parts[index].write_parquet(source / f"{index}.parquet")
        result = groupfit.fit(source, out=out, **MODEL)
        assert (result.summary["has_holdout_x_keys"], result.summary["files_read"]) == (has_keys, files_read)
        assert_matches_rows(result, pl.concat(parts[: index + 1]).partition_by("g"))
    columns = [*COLUMNS, "holdout_bias_se", "holdout_p"]
    np.testing.assert_allclose(result.fits[columns], groupfit.fit(source, **MODEL).fits[columns], rtol=1e-9)
    assert len(groupfit.predict(out, parts[0])) == len(parts[0])
    groupfit.report(out, out=tmp_path / "report.html")


def test_rollup_is_exact_if_every_input_has_the_x_keys(tmp_path):
    rows, keyed, plain = make_rows((1, 1, 1, -1)), tmp_path / "keyed", tmp_path / "plain"
    groupfit.fit(rows, out=keyed, **MODEL)
    groupfit.fit(make_rows((), seed=1), out=plain, **MODEL)
    assert_matches_rows(groupfit.rollup(keyed, by=[]), [rows])
    assert groupfit.rollup([keyed, plain], by=[]).fits["holdout_n", "holdout_unscored"].row(0) == (0, 40)


@pytest.mark.parametrize("options", [{}, {"weights": "w"}, {"cluster_by": "t % 7"}], ids=str)
def test_rows_with_repeated_or_missing_x_are_scored_or_dropped(options):
    x = pl.when(pl.col("t") != 35).then((3 * pl.col("x")).round() * 0.37 + 9.99)
    rows = make_rows((2, 2, -1), 60).with_columns(x=x, z=2 * x + pl.col("violation"))
    result = groupfit.fit(rows, **MODEL, **options)
    assert_matches_rows(result, rows.drop_nulls().partition_by("g"), "weights" in options)
    assert result.fits["n_dropped"].to_list() == [1, 1]
