"""SQL expressions as terms, keys and filters: their values, limits and errors."""

import math
from pathlib import Path

import polars as pl
import pytest

import groupfit

CSV_TEXT = """x,y,code,day,unit price
1,1,007,2026-01-05,1
2,-1,7,2026-01-20,2
3,4,007,2026-02-03,3
4,0,NA,2026-02-04,4
5,9,NA,2026-03-01,NaN
"""


def fit_sample(**options):
    Path("a.csv").write_text(CSV_TEXT)
    return groupfit.fit("a.csv", **{"x": "x", "y": "y"} | options).fits


@pytest.mark.parametrize(
    ("where", "row_count"),
    [
        ("code = '007'", 2),
        ("code IN ('NA', '7')", 3),
        ("code LIKE '0%' -- a comment", 2),
        ("day >= '2026-02-01'", 3),
        ("day = '2026-01-05' OR month(day) = 3", 2),
        ("day < current_date + 100000", 5),
        ('"unit price" > 2', 2),
        ('NOT isnan("unit price")', 4),
        ("ln(y) > -100", 3),
        ("list_sum(list_transform([x, y], lambda v: v * 2)) > 4", 3),
    ],
)
def test_rows_excluded_by_where_are_not_counted_as_dropped(where, row_count):
    assert fit_sample(where=where).select("n", "n_dropped").row(0) == (row_count, 0)


@pytest.mark.parametrize(
    ("by", "keys"),
    [
        ("upper(code)", ["007", "7", "NA"]),
        ('"code"', ["007", "7", "NA"]),
        ("CASE WHEN x < 4 THEN code END", ["007", "7", None]),
        ("month(day)", [1, 2, 3]),
        ("x > 2", [False, True]),
    ],
)
def test_key_column_is_named_after_its_expression(by, keys):
    assert fit_sample(by=by)[by].to_list() == keys


def test_logarithm_of_a_non_positive_value_drops_the_row():
    assert fit_sample(y="ln(y)").select("n", "n_dropped", "y_mean").row(0) == (3, 2, pytest.approx(math.log(36) / 3))


def test_arithmetic_is_done_in_wide_types():
    data = pl.DataFrame({"i": pl.Series([2**30, 1], dtype=pl.Int32), "f": pl.Series([4097, 1], dtype=pl.Float32)})
    assert groupfit.fit(data, x="i * i", y="f * f").fits.select("x_mean", "y_mean").row(0) == (
        2.0**59,
        (4097**2 + 1) / 2,
    )
    with pytest.raises(groupfit.DataError, match="Overflow.*::double"):
        groupfit.fit(data, x="i * i * i", y="f")


def test_nan_is_missing_in_a_parquet_filter():
    pl.DataFrame({"x": [1, 2, 3], "y": [1, 2, 3], "z": [1.0, math.nan, 9.0]}).write_parquet("a.parquet")
    for where in ("z < 5", "z > 5", "isnan(z)"):
        assert groupfit.fit("a.parquet", x="x", y="y", where=where).fits["n"][0] == 1


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ("x + (SELECT 1)", "a subquery"),
        ("x - avg(x)", "an aggregate"),
        ("geomean(x)", "aggregate"),
        ("lag(x) OVER ()", "a window function"),
        ("x; SELECT 1", "not one SQL expression"),
        ("x FROM range(3)", "not one SQL expression"),
        ("x UNION SELECT 1", "not one SQL expression"),
        ("x y", "not one SQL expression"),
        ("x, y", "not one SQL expression"),
        ("x +", "syntax error"),
        ("*", "a list of columns"),
        ("x + random()", "not deterministic"),
        ("unnest([x, y])", "can't be computed"),
        ("2020", "uses no column"),
        ("lnn(x)", "lnn does not exist"),
        ("x" + "+1" * 300, "limit of 200"),
        ("x" + " " * 30_000 + "+1", "limit of 20,000"),
        ("ln(" * 40 + "x" + ")" * 40, "limit of 20,000"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_expression_is_rejected_with_its_reason(x, message):
    with pytest.raises(groupfit.UsageError, match=message):
        fit_sample(x=x)


def test_collated_key_is_rejected():
    with pytest.raises(groupfit.UsageError, match="use lower"):
        fit_sample(by="code COLLATE nocase")


def test_expression_near_the_size_limits_is_evaluated():
    assert fit_sample(x="x" + "+1" * 190, where=f"x IN ({','.join(map(str, range(4000)))})")["x_mean"][0] == 193


def test_unknown_column_error_suggests_the_closest_name():
    with pytest.raises(
        groupfit.DataError, match=r'no column "cod" for by="upper\(cod\)". Did you mean "code"\? Its columns are "x"'
    ):
        fit_sample(by="upper(cod)")


def test_invalid_number_in_an_operand_is_reported_with_its_line():
    Path("b.csv").write_text("x,y\n1,1\n12 EUR,2\n")
    with pytest.raises(groupfit.DataError, match='b.csv, line 3: column "x" holds "12 EUR"'):
        groupfit.fit("b.csv", x="ln(x)", y="y")


def test_keys_that_clash_with_result_columns_get_a_suffix():
    data = pl.DataFrame({"N": [1], "status": ["a"], "status_key": ["b"], "x": [1], "y": [1]})
    assert groupfit.fit(data, x="x", y="y", by=["N", "status", "status_key"]).fits.columns[:4] == [
        "N_key",
        "status_key",
        "status_key_key",
        "n",
    ]


@pytest.mark.parametrize(
    ("values", "where"), [("2026-01-21 TBD", "a >= '2026-03-01'"), ("9 TBD", "a > '50'"), ("9 TBD", "a > x")]
)
def test_one_invalid_value_does_not_make_a_comparison_textual(values, where):
    Path("b.csv").write_text("a,x,y\n" + "".join(f"{value},1,1\n" for value in values.split()))
    with pytest.raises(groupfit.DataError, match='line 3: column "a" holds "TBD"'):
        groupfit.fit("b.csv", x="x", y="y", where=where)


def test_cast_of_text_is_rejected_with_a_decimal_comma():
    assert fit_sample(y="try_cast(code AS double)")["n"][0] == 3
    with pytest.raises(groupfit.UsageError, match="ignores `decimal`"):
        fit_sample(y="try_cast(code AS double)", decimal=",")


@pytest.mark.parametrize(
    "by",
    [
        *("format('{}-{}', x > 0, code)", "printf('%s', code)", "concat(code, '')", "hash(code)", "code || ''"),
        *("split_part(code, '-', 1)", "[code][1]", "coalesce(code, 'none')", "list_value(code)::varchar", "hex(code)"),
        *("if(x > 0, code, NULL)", "array_to_string([code], '')", "url_encode(code)", "{'a': code}::varchar"),
    ],
)
def test_key_expression_receives_the_original_text(by):
    assert sorted(fit_sample(by=by, where="x < 4")["n"]) == [1, 2]


def test_key_expression_can_format_numbers_and_dates():
    assert len(fit_sample(by="format('{:03d}', \"unit price\")", where="x < 4")) == 3
    assert fit_sample(by="strftime(day, '%m')").to_series().to_list() == ["01", "02", "03"]


@pytest.mark.parametrize("ratio", ["y / y", "1 + 2 * (y / y) - 2", "abs(y / y)", "greatest(y / y, 0)", "(1 / y) * y"])
def test_zero_divided_by_zero_is_missing_in_any_subexpression(ratio):
    assert fit_sample(where=f"{ratio} > 0.5")["n"][0] == 4


@pytest.mark.parametrize("condition", ["flag", "(x > 2)", "(x IN (3, 4, 5))", "(NOT x < 3)", "isfinite(ln(x - 2))"])
def test_boolean_counts_as_0_or_1_in_arithmetic(condition):
    data = pl.DataFrame({"x": [1, 2, 3, 4, 5], "y": 1}).with_columns(flag=pl.col("x") > 2)
    assert groupfit.fit(data, x=f"coalesce({condition}, false) * x", y="y").fits["x_mean"][0] == pytest.approx(2.4)
    assert groupfit.fit(data, x=f"x + {condition} * 2", y="y", where="x > 2").fits["x_mean"][0] == 6


def test_log_without_a_base_is_rejected():
    with pytest.raises(groupfit.UsageError, match=r"ln\(\) or log10\(\)"):
        fit_sample(x="1 + log(x)")
    assert fit_sample(x="log(2, x)", where="x = 4")["x_mean"][0] == 2


def test_modulo_by_zero_is_missing():
    data = pl.select(a=pl.int_range(60), b=pl.int_range(60) % 6, y=pl.int_range(60) ** 2)
    assert groupfit.fit(data, x="a % b", y="y").fits["n_dropped"][0] == 10
