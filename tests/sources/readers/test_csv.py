"""CSV dialects, value formats, non-data lines, and the errors for invalid files."""

import csv
import gzip
import io
import random
import re
from datetime import date, datetime, timedelta
from pathlib import Path

import polars as pl
import pyarrow as pa
import pytest

import groupfit
from groupfit.sources.readers.csv import reader as csv_reader
from oracle import assert_same_fits, assert_within_error_bounds, fit_exact_line


@pytest.fixture(params=["one block", "tiny blocks"])
def fit_csv(request, monkeypatch):
    """A function that fits CSV content. Results and line numbers must not depend on the block or head size."""
    if request.param == "tiny blocks":
        monkeypatch.setattr(csv_reader, "HEAD_BYTES", 1)
        monkeypatch.setattr(csv_reader, "BLOCK_BYTES", 16)

    def fit_content(content, **options):
        Path("data.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return groupfit.fit("data.csv", **{"x": "x", "y": "y"} | options).fits

    return fit_content


def fit_with_suggested_options(fit_csv, content, **options):
    """Return the fits after applying the line option that each error suggests, and those options."""
    applied_options = {}
    while True:  # each of the two options is applied at most once
        try:
            return fit_csv(content, **options, **applied_options), applied_options
        except groupfit.DataError as error:
            suggestion = re.search(r"(first|last)_line=(\d+)", str(error))
            if not suggestion or f"{suggestion[1]}_line" in applied_options or re.search(r"\bna\b", str(error)):
                raise
            applied_options[f"{suggestion[1]}_line"] = int(suggestion[2])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_dialect_matches_fit_of_clean_frame(fit_csv, seed):
    rng = random.Random(seed)
    keys = rng.sample(["NA", "007", "7", "1.10", "1.1", "Ås", 'say "hi"', "a,b;c|d", "two\nlines", "null", None], 3)
    rows = [
        (rng.choice(keys), rng.choice([None, *[rng.randint(-9999999, 9999999) / 100] * 9]), rng.randint(0, 99) / 4)
        for _ in range(24)
    ]
    rows.append(("last", 1234.25, 0.25))
    separator, mark = rng.choice(",;\t|"), rng.choice(".,")
    thousands, sign = rng.choice(["", "," if mark == "." else ".", "'", "\u00a0"]), rng.choice(["{}", "${}", "{} €"])

    def format_number(number):
        if number is None:
            return rng.choice(["", "NA", "N/A", "#N/A", "NaN", "null"])
        return sign.format(f"{number:,}".translate({44: thousands, 46: mark}))

    order = rng.sample(range(4), 4)
    header = [rng.choice([name, name.upper(), f"{name} "]) for name in ("g", "x", "y", "note")]
    table = [header] + [
        [g, format_number(x), format_number(y), rng.choice(["", '5" pipe', "a\r\nb"])] for g, x, y in rows
    ]
    table = [[row[index] for index in order] for row in table]
    features = {feature for feature in ("total", "repeat", "units", "second", "notes") if rng.random() < 0.35}

    def order_cells(*cells):
        return [cells[index] for index in order]

    for _ in range(rng.randint(0, 3)):
        table.insert(rng.randint(1, len(table)), rng.choice([[], [""] * 4]))
    if "repeat" in features:
        table.insert(rng.choice([k + 1 for k, row in enumerate(table) if any(row)]), table[0])
    if "total" in features:
        cells = ["", "", format_number(sum(y for _, _, y in rows)), ""]
        cells[rng.choice([0, 1, 3])] = rng.choice(["Total", "SUM", "Grand total", "totals:"])
        table += [order_cells(*cells), *[[]] * rng.randint(0, 2)]
    if "second" in features:
        table += [rng.choice([[], ["Yearly figures"]]), table[0], order_cells("last", "5", "70", "")]
    if "notes" in features:
        table += [[], order_cells("", "Source: a survey", "", "")]
    if "units" in features and table[1] != table[0]:
        table.insert(1, order_cells("", "Deg C", "%", ""))
    table = rng.choice([[], [["Sales, x and y"], []], [["Report", "", "", ""]]]) + table
    text = io.StringIO()
    quoting = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
    end = rng.choice(["\n", "\r\n", "\r"])
    for row in table:
        csv.writer(text, delimiter=separator, quoting=quoting, lineterminator="\r\n").writerow(row)
        text.seek(text.tell() - 2)
        text.truncate()
        text.write(end)
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    encoding_option = None if encoding.startswith("utf-8") else encoding
    actual, applied_options = fit_with_suggested_options(
        fit_csv, text.getvalue().encode(encoding), by="g", encoding=encoding_option
    )
    assert ("last_line" in applied_options) == (
        "second" in features or ("notes" in features and "total" not in features)
    )
    clean = pl.DataFrame(rows, schema={"g": pl.String, "x": pl.Float64, "y": pl.Float64}, orient="row")
    assert_same_fits(actual, groupfit.fit(clean, x="x", y="y", by="g").fits)


@pytest.mark.parametrize(
    ("values", "numbers"),
    [
        (["1", "2", "3", "4.5"], [1, 2, 3, 4.5]),
        (["NA", "1", "2", " 4 "], [None, 1, 2, 4]),
        (
            ["1700000000000000001", "1700000000000000002", "1700000000000000004"],
            [1700000000000000000 + k for k in (1, 2, 4)],
        ),
        (["1", "18446744073709551615", "3"], [1, 2**64 - 1, 3]),
        (["12.5%", "7 %", "-3%"], [0.125, 0.07, -0.03]),
        (["(1,200.50)", "−3", "-$4", "1,23,456", "5-"], [-1200.5, -3, -4, 123456, -5]),
        (["1.000", "2.000", "3,5"], [1000, 2000, 3.5]),
        (["1.000", "2.000", "3.125"], [1, 2, 3.125]),
        (["1,000", "2,000", "1,000,000"], [1e3, 2e3, 1e6]),
        (["1e3", "inf", "2E-1", ".5"], [1000, None, 0.2, 0.5]),
    ],
    ids=str,
)
def test_formatted_numbers_are_parsed_exactly(fit_csv, values, numbers):
    actual = fit_csv("x\ty\n" + "".join(f"{value}\t{k * k}\n" for k, value in enumerate(values)))
    usable = [(number, k * k) for k, number in enumerate(numbers) if number is not None]
    assert_within_error_bounds(actual.row(0, named=True), fit_exact_line(*zip(*usable, strict=True)))


@pytest.mark.parametrize(
    "date_format",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%-d.%-m.%Y", "%d %b %Y", "%d-%b-%Y", "%B %d, %Y"),
        *("%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S.%f", "%Y-%m-%d %H:%M", "%d/%m/%Y %H:%M:%S", "%m/%d/%Y %I:%M %p"),
        *("%Y-%m-%dT%H:%M:%S+00:00", "%Y-%m-%d %H:%M:%S UTC"),
    ],
)
def test_date_format_is_inferred(fit_csv, date_format):
    timestamps = [datetime(2026, 1, 2) + timedelta(days, hours=days * (":" in date_format)) for days in (0, 3, 35, 20)]
    actual = fit_csv(
        "x;y\n" + "".join(f"{timestamp:{date_format}};{k}\n" for k, timestamp in enumerate(timestamps)),
        time_unit="hour",
    )
    hours = [(timestamp - datetime(1970, 1, 1)) // timedelta(hours=1) for timestamp in timestamps]
    assert_within_error_bounds(actual.row(0, named=True), fit_exact_line(hours, range(4)))


def test_utc_offsets_and_nanoseconds_are_preserved(fit_csv):
    text = "x,y\n1970-01-01T01:00:00.000000001+01:00,1\n1970-01-01T00:00:00.000000002Z,2\n"
    text += "1969-12-31 19:00:00.000000003-05,3"
    assert fit_csv(text, time_unit="second").select("x_mean", "slope").row(0) == pytest.approx(
        (2e-9, 1e9), rel=1e-12, abs=0
    )


@pytest.mark.parametrize(
    ("keys", "expected_keys"),
    [
        (["10", "9", "-1", ""], [-1, 9, 10, None]),
        (["7", "8", "007"], ["007", "7", "8"]),
        (["7", "+7"], ["+7", "7"]),
        (["7", "NA"], ["7", "NA"]),
        (["0", "-0"], ["-0", "0"]),
        (["T", "F"], ["F", "T"]),
        (["", "a", "a ", "\ta", " "], ["a", None]),
        (["\u00e5", "a\u030a", "\u00c5"], ["\u00c5", "\u00e5"]),
        (["2026-02-01", "2026-01-31"], [date(2026, 1, 31), date(2026, 2, 1)]),
        (["2026-02-01", "2026-02-30"], ["2026-02-01", "2026-02-30"]),
        (["1", "99999999999999999999"], ["1", "99999999999999999999"]),
    ],
    ids=str,
)
def test_keys_are_typed_only_if_they_round_trip(fit_csv, keys, expected_keys):
    assert fit_csv("g,x,y\n" + "".join(f"{key},1,1\n" for key in keys), by="g")["g"].to_list() == expected_keys


@pytest.mark.parametrize(
    ("content", "options", "x_mean"),
    [
        ("x;y\n1.000;1\n3.000;2\n", {"decimal": ","}, 2000),
        ("x;y\n1.000;1\n3.000;2\n", {"decimal": "."}, 2),
        ("x;y\n1.000;1\n3.000;2,5\n", {}, 2000),
        ('x,y\n"1,000",1\n"3,000",2.5\n', {}, 2000),
        ("x:y\n1:1\n3:2\n", {"separator": ":"}, 2),
        ("x,y\n02/01/70,1\n04/01/70,2\n", {"date_format": "%d/%m/%y"}, 2),
        ("x,y\n19700102,19700102\n19700104,2\n", {"date_format": "%Y%m%d"}, 2),
        ("x,y\n1,1\n-,1\n-999,1\n3,2\n", {"na": ["-", "-999"]}, 2),
        ("x,y\n$ -,1\n$ 4.00,2\n", {}, 2),
        ("x,y\n0,1\n400%,2\n", {}, 2),
        ("x,y\nTRUE,1\ntrue,2\nFalse,2\nFALSE,2\n", {}, 0.5),
        ("t,x,y\n2001,1200,1\n2001,1400,2\n", {"time": "t", "window": "1y", "date_format": "%Y"}, 1300),
        ("x\ty\n1.000\t1\n3.000\t2,5\n", {}, 2000),
        ("x\ty\n1\t1,5\n3.999\t2\n", {}, 2000),
        ("x;y\n1,5;1\n3.998,5;2\n", {}, 2000),
        ("X,x,y\n9,1,1\n9,3,2\n", {}, 2),
        ("a,a,x,y\n9,9,1,1\n9,9,3,2\n", {}, 2),
        ('x, y, note\n1, 1, "a, b"\n3, 2, c\n', {}, 2),
        ('x,y,a,b,c,d,e\n1,1,5" pipe,,,,1\n2,1,,,,,1\n3,2,6" pipe,,,,1\n', {}, 2),
        ("x,y,note\n1,1\n3,2,a\n", {}, 2),
        ("sep=;\nx;y\r\n1;1\n2;1\r3;2", {}, 2),
        ('"net\nx",y\n1,1\n3,2\n', {"x": "net x"}, 2),
    ],
)
def test_irregular_file_is_parsed_correctly(fit_csv, content, options, x_mean):
    assert fit_csv(content, **options)["x_mean"].to_list() == pytest.approx([x_mean])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('x,y,n\n1,1,"a\nb"\n\n2,2,\n12 EUR,3,\n', 'line 6: column "x" holds "12 EUR", which is not a number'),
        ("x,y\n1,oops\n2,3\n", 'line 2: column "y" holds "oops"'),
        ("x,y,a,b,c,d,e\n1,1,,,,,1\n1,000,3,,,,,1\n2,2,,,,1\n", "line 3: the row has 8 fields, but the header has 7"),
        ("x,y,n\n1,1,\n1,000,3,\n", "line 3: the row has 4 fields"),
        ('x,y,n\n1,1,a\n2,2,"b\n3,3,c\n', "line 3: a quote is never closed"),
        ("x,y,n\n1,1,a\n2,2", "line 3: the file ends in the middle of a row"),
        ("x,y,x\n1,1,1\n", 'line 1: column "x" occurs twice'),
        ("x;y\n1;1\n1.234;2\n", 'line 3: column "x" holds "1.234".*decimal='),
        ('x,y\n"1,234",1\n', 'line 2: column "x" holds "1,234".*decimal='),
        ("x;y\n1,5;1\n2.5;2\n", 'column "x".*decimal mark differs'),
        ("x,y\n$1,1\n€2,2\n", 'line 3: column "x" holds "€2".*one unit'),
        ("x,y\n1%,1\n0.5,2\n", 'line 3: column "x" holds "0.5".*one unit'),
        ("x,y\n01/01/2026,1\n01/02/2026,2\n", 'line 3: column "x" holds "01/02/2026".*date_format'),
        ("x,y\n01/02/26,1\n", "line 2: .*date_format"),
        ("x,y\n2026-01-05,1\n2026-02-30,2\n", 'line 3: column "x" holds "2026-02-30"'),
        ("x,y\n13/01/2026,1\n01/13/2026,2\n", "date_format"),
        (b"x,y,n\n1,1,a\n2,2,\xe5\n", "line 3: the text is not valid UTF-8.*encoding="),
        ("x,y\n1,1\n".encode("utf-16-le"), "line 1: .*encoding="),
        ("x:y\n1:1\n", "set `separator`"),
        ("\n\n", "is empty"),
        ("x,y\n", "no usable row"),
        ("x,y\nNA,1\n", "no usable row"),
    ],
)
def test_invalid_file_error_names_line_and_cause(fit_csv, content, message):
    with pytest.raises(groupfit.DataError, match=rf"^data\.csv.*{message}"):
        fit_csv(content)


def test_date_that_violates_date_format_is_not_read_as_number(fit_csv):
    with pytest.raises(groupfit.DataError, match=r'line 3: column "x" holds "20261301".*date_format'):
        fit_csv("x,y\n20260101,1\n20261301,2\n", date_format="%Y%m%d")


@pytest.mark.parametrize("start", ["", "x,y\n1,1\n"])
def test_line_over_size_limit_is_rejected(start):
    Path("data.csv").write_text(start + "9" * (30 << 20))
    with pytest.raises(groupfit.DataError, match="limit of 16 MiB"):
        groupfit.fit("data.csv", x="x", y="y")


@pytest.mark.parametrize(
    ("name", "compress"),
    [("a.csv.gz", gzip.compress), ("a.csv.zst", lambda data: pa.compress(data, "zstd", asbytes=True))],
)
def test_compressed_file_is_read_and_truncation_is_reported(name, compress):
    content = compress(b"x,y\n1,2\n") + compress(b"".join(b"%d,%d\n" % (k, 2 * k) for k in range(5000)))
    Path(name).write_bytes(content)
    assert groupfit.fit(name, x="x", y="y").fits.select("n", "slope").row(0) == (5001, pytest.approx(2))
    Path(name).write_bytes(content[:-100])
    with pytest.raises(groupfit.DataError, match=f"{name} is truncated or corrupt"):
        groupfit.fit(name, x="x", y="y")


def test_number_format_is_inferred_per_file():
    bodies = ["1;1\n3;2\n", "1,5;1\n2,5;2\n", "", '1.5;1\n\n2.5;"2\n"\n', "1.000,0;1\n-996;2"]
    for index, body in enumerate(bodies):
        Path(f"{index}.csv").write_text("x;y\n" + body)
    fits = groupfit.fit(".", x="x", y="y", by_file=True).fits
    assert fits.select("file", "n", "x_mean").rows() == [(f"{index}.csv", 2, 2) for index in (0, 1, 3, 4)]


def test_decimal_comma_in_one_file_makes_points_ambiguous_in_others():
    Path("1.csv").write_text("x\ty\n1\t1.234,5\n")
    Path("2.csv").write_text("x\ty\n2\t3.100\n")
    with pytest.raises(groupfit.DataError, match='2.csv, line 2: column "y" holds "3.100".*decimal='):
        groupfit.fit(".", x="x", y="y")


@pytest.mark.parametrize("row", ["3,3,c", '3,3,"c"', '3,3,""'])
@pytest.mark.parametrize("rows", [3, 50_000, 5_000_000])
def test_unclosed_quote_is_reported_at_its_opening_line(row, rows):
    Path("a.csv").write_text('x,y,n\n2,2,"b\n' + f"{row}\n" * rows)
    with pytest.raises(groupfit.DataError, match="line 2:"):
        groupfit.fit("a.csv", x="x", y="y")


@pytest.mark.parametrize("title", ["", "a title"])
def test_header_is_found_only_within_line_limit(title):
    Path("a.csv").write_text(f"{title}\n" * 999 + "x,y\n1,1\n")
    assert groupfit.fit("a.csv", x="x", y="y").summary["rows_used"] == 1
    Path("a.csv").write_text(f"{title}\n" * 1000 + "x,y\n1,1\n")
    with pytest.raises(groupfit.DataError, match="first 1,000 lines"):
        groupfit.fit("a.csv", x="x", y="y")


@pytest.mark.parametrize("seed", range(10))
def test_space_aligned_table_matches_fit_of_clean_frame(fit_csv, seed):
    rng = random.Random(seed)
    rows = [(rng.choice(["a", "b  c" if seed % 2 else "b"]), rng.randint(0, 999), rng.random()) for _ in range(12)]
    table = [("g", "x", "y"), *rows[:6], ("g", "x", "y"), *rows[6:], ("Total", "NA", sum(y for _, _, y in rows))]
    cells = [[f'"{cell}"' if " " in str(cell) else str(cell) for cell in row] for row in table]
    pad, end = rng.choice([str.ljust, str.rjust]), rng.choice(["\n", "\r\n", " \n"])
    actual = fit_csv("".join(" ".join(pad(cell, 22) for cell in row) + end for row in cells), by="g", separator=" ")
    clean = pl.DataFrame(rows, schema=["g", "x", "y"], orient="row")
    assert_same_fits(actual, groupfit.fit(clean, x="x", y="y", by="g").fits)


@pytest.mark.parametrize(
    ("content", "options", "n"),
    [
        ("x,y\n1,2\n2,5\nTotal,7", {}, 2),
        ("g,x,y\na,1,2\nb,2,5\nTotal,3,7\n\nSource: a survey\n", {"y": "ln(y)"}, 2),
        ("g,x,y\na,1,0.3\nb,2,0.3\nc,3,0.3\nSum,6,1.0\n", {}, 3),
        ("g,a,b,c,d,x,y\na,,,,,1,2\nb,,,,,2,5\nTotal,,,,,3,7\n", {}, 2),
        ("g,x,y\na,1,2\nb,2,5\nTotal,3,8\n", {}, 3),
        ("g,x,y\nTotal,1,2\nTotal,2,5\nTotal,3,7\n", {}, 3),
        ("g,x,y\na,1,2\nb,2,5\nTotalEnergies,3,7\n", {}, 3),
        ('\ufeff"x","y"\n1,2\n\ufeff"x","y"\n2,5\n', {}, 2),
        ('x,y,n\n1,2,"a\n\nx,y,n\nb"\nx,y,n\n2,5,\n', {}, 2),
        ("0,1\n0,1\n2,5\n", {"x": "0", "y": "1"}, 2),
        (",y\n1,2\n2,5\n", {"x": "column_1"}, 2),
        ("x,y\n" + "1,2\n" * 1100 + "\ny,n,x\n1,,2\n2,,5\n", {"first_line": 1104}, 2),
        ('x y n\n1 2 "a b"\n2 5 c\n', {"separator": " "}, 2),
        ("n x m y\na 1  2\n 2 b 5\n", {"separator": " "}, 2),
        (" x y\n0 1 2\n1 2 5\n", {"separator": " "}, 2),
    ],
    ids=lambda value: str(value)[:40],
)
def test_only_data_rows_are_counted(fit_csv, content, options, n):
    assert fit_csv(content, **options).select("n", "n_dropped").row(0) == (n, 0)


@pytest.mark.parametrize(
    ("content", "expected_options"),
    [
        ("x,y\n1,2\n2,5\n\nx,y\n7,7\n", {"last_line": 3}),
        ("x,y\n1,2\n2,5\ny,x\n7,7\n", {"last_line": 3}),
        ("x,y\n1,2\n2,5\n\na,b,c\n7,7,7\n", {"last_line": 3}),
        ("x,y\n1,2\n2,5\nCopyright", {"last_line": 3}),
        ("x,y\n1,2\n2,5\n\nSource: a survey, 2024\n", {"last_line": 3}),
        ("logger\nx,y\nDeg C,%\nAvg,Avg\n1,2\n2,5\n", {"first_line": 5}),
    ],
)
def test_suggested_line_option_excludes_lines_outside_table(fit_csv, content, expected_options):
    fits, applied_options = fit_with_suggested_options(fit_csv, content)
    assert (fits["slope"][0], applied_options) == (pytest.approx(3), expected_options)


def test_errors_that_no_line_option_fixes_name_their_cause(fit_csv):
    with pytest.raises(groupfit.DataError, match=r"\bna\b"):
        fit_csv("x,y\n-,-\n1,2\n")
    with pytest.raises(groupfit.DataError, match="line 3: the row has 2 fields"):
        fit_csv("x  y  z\n1  2  3\n2     4\n3  4  5\n", separator=" ")
    with pytest.raises(groupfit.DataError, match="`first_line` must be at least 2; got 1"):
        fit_csv("x,y\n1,2\n", first_line=1)


def test_totals_row_is_excluded_per_file():
    for k in range(20):
        total = f"Total,3,{2 * k + 3}\n" * (k % 3 > 0)
        Path(f"{k}.csv.gz").write_bytes(gzip.compress(f"g,x,y\n7,1,{k + 1}\n7,2,{k + 2}\n{total}".encode()))
    assert groupfit.fit(".", x="x", y="y", by="g").fits.select("g", "n").rows() == [(7, 40)]


def test_trailing_nul_characters_are_stripped_from_keys(fit_csv):
    assert fit_csv("g,x,y\na,1,2\na\0\0,2,5\n", by="g").select("g", "n").rows() == [("a", 2)]
