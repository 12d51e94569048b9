"""Levels of effects, categories and clusters, across text formats and across groups."""

import numpy as np
import polars as pl
import pytest

import groupfit


def make_dose_rows(seed=0, size=60):
    random = np.random.default_rng(seed)
    dose, x = random.choice([2.5, 5, 10], size), random.normal(size=size)
    return pl.DataFrame({"dose": dose, "x": x, "y": dose + x + random.normal(size=size)})


@pytest.mark.parametrize("model", [{"absorb": "dose"}, {"cluster_by": "dose"}, {"x": ["x", "C(dose)"]}], ids=str)
@pytest.mark.parametrize(("na_value", "na"), [("NA", []), ("-999", ["-999"]), ("?", ["?"])])
def test_levels_parsed_from_text_match_the_typed_table(tmp_path, model, na_value, na):
    data, model = make_dose_rows(), {"x": "x", "y": "y"} | model
    data[:30].with_columns(pl.col("dose").cast(pl.String).str.strip_suffix(".0")).write_csv(tmp_path / "a.csv")
    (tmp_path / "b.csv").write_text(data[30:].write_csv() + f"{na_value},1,100\n")
    actual, expected = groupfit.fit(tmp_path, na=na, **model), groupfit.fit(data, **model)
    assert actual.fits["n_dropped"].to_list() == [1]
    assert actual.terms["term"].equals(expected.terms["term"])
    assert np.allclose(actual.terms["estimate", "se"], expected.terms["estimate", "se"], rtol=1e-12)
    assert set(groupfit.predict(actual, data)["fit_status"]) == {"ok"}


def test_na_among_country_codes_is_a_level_unless_listed_in_na(tmp_path):
    data = make_dose_rows().with_columns(country=pl.col("dose").replace_strict({2.5: "NA", 5: "ZA", 10: "BW"}))
    data.write_csv(tmp_path / "a.csv")
    for source in (data, tmp_path):
        assert groupfit.fit(source, x="x", y="y", cluster_by="country").fits["n_clusters"][0] == 3
        assert groupfit.fit(source, x="x", y="y", cluster_by="country", na="NA").fits["n_clusters"][0] == 2


def test_level_with_two_date_formats_is_rejected():
    data = make_dose_rows().with_columns(
        day=pl.when(pl.col("x") > 0).then(pl.lit("2026-03-21")).otherwise(pl.lit("21/03/2026"))
    )
    with pytest.raises(groupfit.DataError, match="two formats"):
        groupfit.fit(data, x="x", y="y", absorb="day")


def test_only_estimates_with_the_same_base_level_are_compared(tmp_path):
    data = pl.concat(make_dose_rows(seed).with_columns(g=pl.lit(seed)) for seed in range(4))
    model = {"x": ["x", "C(dose)"], "y": "y", "by": "g", "out": tmp_path / "out"}
    before = groupfit.fit(data.filter((pl.col("g") > 0) | (pl.col("dose") > 3)), **model)
    pooled = before.pooled.filter(term="dose=10")
    assert pooled["relative_to", "groups"].rows() == [("dose=2.5", 3), ("dose=5", 1)]
    assert np.allclose(pooled["estimate"], [7.5, 5], atol=0.7)
    assert before.pooled.filter(term="x")["groups"].to_list() == [4]
    assert before.adjusted["shrunk"].count() == len(before.terms) == len(before.adjusted)
    changes = groupfit.fit(data, **model).changes
    assert set(changes.filter(pl.col("change").is_null())["g", "term"].rows()) == {
        (0, term) for term in ("intercept", "dose=5", "dose=10")
    }


def test_levels_in_disconnected_components_have_no_prediction():
    data = pl.concat(
        make_dose_rows(s).with_columns(pl.col("dose") + 100 * s, t=pl.int_range(60) % 4 + 4 * s) for s in (0, 1)
    )
    result = groupfit.fit(data, x="x", y="y", absorb=["dose", "t"])
    actual = groupfit.predict(result, pl.DataFrame({"dose": [5, 5, 105], "t": [1, 5, 5], "x": 0.0}))
    assert actual["fit_status"].to_list() == ["ok", "unknown_level", "ok"]
    assert actual["predicted"].is_null().to_list() == [False, True, False]


@pytest.mark.parametrize("formula", ["y ~ x:b", "y ~ b + x:b", "y ~ x + b - 1", "y ~ x:I(dose > 3)"])
def test_boolean_without_its_margin_is_rejected(formula):
    data = make_dose_rows().with_columns(b=pl.col("dose") > 3)
    with pytest.raises(groupfit.UsageError, match="true or false"):
        groupfit.fit(data, formula=formula)
    for valid_formula in ("y ~ x*b", "y ~ x + x:b", "y ~ x:dose - 1"):
        assert groupfit.fit(data, formula=valid_formula).fits["status"][0] == "ok"


@pytest.mark.parametrize(
    ("first_keys", "second_keys", "sql_type"),
    [
        (["7", "8"], ["7.0", "8.0"], "bigint"),
        (["TRUE", "FALSE"], ["True", "False"], "boolean"),
        (
            ["2024-01-01 06:00:00", "2024-01-01 12:00:00"],
            ["2024-01-01T06:00:00.000", "2024-01-01T12:00:00.000"],
            "timestamp",
        ),
    ],
)
def test_key_in_two_formats_is_rejected_until_it_is_cast(first_keys, second_keys, sql_type):
    for name, keys in {"a.csv": first_keys, "b.csv": second_keys}.items():
        pl.DataFrame({"k": keys, "y": [1, 2]}).write_csv(name)
        assert len(groupfit.fit(name, y="y", by="k").fits) == 2
    with pytest.raises(groupfit.DataError, match=f"To merge them, write k::{sql_type}"):
        groupfit.fit(["a.csv", "b.csv"], y="y", by="k")
    assert groupfit.fit(["a.csv", "b.csv"], y="y", by=f"k::{sql_type}").fits["n"].to_list() == [2, 2]
    assert groupfit.fit(["a.csv", "b.csv"], y="y", by="k::varchar").fits["n"].to_list() == [1] * 4


@pytest.mark.parametrize("keys", [["7", "7.0", "7.1"], ["1", "1.0", "01"], ["True", "TRUE", "x"], ["2,5", "5", "NA"]])
def test_codes_with_equal_values_stay_distinct_keys(keys):
    pl.DataFrame({"k": keys, "y": 1}).write_csv("a.csv")
    assert len(groupfit.fit("a.csv", y="y", by="k").fits) == 3


@pytest.mark.parametrize(
    "levels", [["2,5", "10", "NA"], ["5%", "10%", "#N/A"], ["2024-01-01 06:00:00", "2024-01-01 12:00:00", "NA"]]
)
def test_na_among_formatted_values_is_rejected_as_a_level(levels):
    pl.DataFrame({"k": levels * 2, "y": range(6)}).write_csv("a.csv")
    with pytest.raises(groupfit.DataError, match=f'specify na="{levels[-1]}"'):
        groupfit.fit("a.csv", formula="y ~ C(k)")
    assert groupfit.fit("a.csv", formula="y ~ C(k)", na=levels[-1]).fits["n"].item() == 4
    assert groupfit.fit("a.csv", y="y", x="C(k::varchar)").fits["n"].item() == 6


def test_float32_level_equals_its_float64_level():
    rows = pl.DataFrame({"k": [0.1, 0.2], "y": [1.0, 4.0]})
    rows.write_parquet("a.parquet")
    rows.cast({"k": pl.Float32}).write_parquet("b.parquet")
    terms = groupfit.fit(["a.parquet", "b.parquet"], formula="y ~ C(k)").terms
    assert dict(terms["term", "estimate"].rows()) == pytest.approx({"intercept": 1, "k=0.2": 3})


def test_timestamp_can_be_the_reference_level():
    rows = pl.DataFrame({"at": np.array(["2024-01-01T06", "2024-01-01T12"] * 2, "M8[us]"), "y": [1.0, 4.0, 1.0, 4.0]})
    terms = groupfit.fit(rows, formula="y ~ C(`at`, ref = '2024-01-01 12:00:00')").terms
    assert terms["estimate"].to_list() == pytest.approx([4, -3])


@pytest.mark.parametrize("option", ["absorb", "by"])
@pytest.mark.parametrize("term", ["log1p(z)", "greatest(z, 0)", "pmin(z, 9.5)"])
def test_numeric_function_in_a_key_parses_decimal_commas(option, term):
    rows = pl.DataFrame({"z": [0.5, 0.5, 1.5, 1.5], "x": [1, 2, 1, 2], "y": [1, 3, 11, 13]})
    rows.write_csv("a.csv", separator=";", decimal_comma=True)
    result = groupfit.fit("a.csv", x="x", y="y", **{option: term})
    assert result.terms.filter(term="x")["estimate"].to_list() == pytest.approx([2] if option == "absorb" else [2, 2])
    assert groupfit.predict(result, "a.csv")["predicted"].to_list() == pytest.approx([1, 3, 11, 13])
