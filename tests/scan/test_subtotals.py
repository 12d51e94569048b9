"""Subtotals are rejected with a suggested --where, and that --where gives the fit of the other rows."""

import ast
import csv
from pathlib import Path

import numpy as np
import pytest
import xlsxwriter

import groupfit

ROWS = {"North": [(1, 3), (2, 13), (4, 29)], "South": [(1, 43), (3, 53), (8, 79)], "West": [(2, 11), (5, 17)]}
SLOPE = np.polyfit(*zip(*(row for rows in ROWS.values() for row in rows), strict=True), 1)[0]
TOTAL = 248


def make_table(
    make_subtotal,
    last_row=("Grand Total", "", 26, TOTAL),
    make_detail=lambda region, x: (region, "a", x),
    name="region",
):
    """Return the rows of a table with subtotals. The two functions return a row's first three cells."""
    lines = [(name, "store", "x", "y")]
    for region, rows in ROWS.items():
        lines += [(*make_detail(region, x), y) for x, y in rows]
        lines += [(*make_subtotal(region, sum(x for x, _ in rows)), sum(y for _, y in rows))]
    return [*lines, last_row] if last_row else lines


def make_labelled_subtotal(region, x):
    return f"{region} Total", "", x


TABLES = {
    "labelled": make_table(make_labelled_subtotal),
    "one label": make_table(lambda region, x: (region, "Total", x), ("", "Total", 26, TOTAL)),
    "label once": make_table(lambda _, x: ("", "Subtotal:", x), make_detail=lambda region, x: (region, "", x)),
    "no label": make_table(lambda region, x: (region, "", x)),
    "label in x": make_table(lambda region, _: ("", "", f"Sum of {region}"), ("", "", "Sum", TOTAL)),
    "a store named Total": make_table(
        make_labelled_subtotal, make_detail=lambda region, x: ("Total Wine" if x == 1 else region, "", x)
    ),
    "total of everything": make_table(make_labelled_subtotal, ("Total", "", 52, 2 * TOTAL)),
    "no grand total": make_table(make_labelled_subtotal, None),
    "nested": [
        *make_table(lambda region, x: (region, "a Total", x), None),
        ("All Total", "", 26, TOTAL),
        ("Total", "", 26, TOTAL),
    ],
    "keyword": make_table(make_labelled_subtotal, name="group"),
    "odd name": make_table(make_labelled_subtotal, name='Sales "region"'),
    "no name": make_table(make_labelled_subtotal, name=""),
    "empty rows below": [*make_table(make_labelled_subtotal), *[("",) * 4] * 3000, ("Source: a survey",)],
}


def write_table(lines, name="a.csv"):
    if name.endswith("csv"):
        with open(name, "w", newline="") as file:
            csv.writer(file).writerows(lines)
    else:
        with xlsxwriter.Workbook(name) as workbook:
            sheet = workbook.add_worksheet()
            for row_index, line in enumerate(lines):
                sheet.write_row(row_index, 0, line)
    return name


def get_suggested_where(source, **options):
    with pytest.raises(groupfit.DataError, match="has subtotals") as caught:
        groupfit.fit(source, x="x", y="y", **options)
    return ast.literal_eval(str(caught.value).rpartition("where=")[2])


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
@pytest.mark.parametrize("layout", TABLES)
def test_suggested_where_excludes_the_subtotals(layout, name):
    write_table(TABLES[layout], name)
    fits = groupfit.fit(name, x="x", y="y", where=get_suggested_where(name)).fits
    assert fits.select("n", "n_dropped", "slope").row(0) == (8, 0, pytest.approx(SLOPE))


def test_unrelated_where_does_not_suppress_the_error():
    write_table(TABLES["labelled"])
    where = get_suggested_where("a.csv", where="x > 1 OR y > 40", by="region")
    assert groupfit.fit("a.csv", x="x", y="y", where=where, by="region").fits["n"].to_list() == [2, 3, 2]


def test_subtotals_alone_can_be_fitted_and_every_row_predicted():
    result = groupfit.fit(write_table(TABLES["labelled"]), x="x", y="y", where="region LIKE '%Total'")
    assert result.fits["n"][0] == 3
    assert len(groupfit.predict(result, "a.csv")) == 12


def test_totals_in_their_own_group_are_data():
    write_table(make_table(lambda region, x: (region, "Total", x), None))
    assert groupfit.fit("a.csv", x="x", y="y", by="store").fits.select("store", "n").rows() == [("Total", 3), ("a", 8)]


def test_unlabelled_subtotals_are_rejected():
    write_table(make_table(lambda region, x: (region, "all", x)))
    with pytest.raises(groupfit.DataError, match=r"line 13: .*subtotals.*`where` and .*last_line=12"):
        groupfit.fit("a.csv", x="x", y="y")
    assert groupfit.fit("a.csv", x="x", y="y", where="store <> 'all'", last_line=12).fits["n"][0] == 8


def test_subtotals_are_detected_in_one_of_several_files_and_in_a_job():
    Path("d").mkdir()
    write_table([("region", "store", "x", "y"), ("East", "a", 1, 1)], "d/a.csv")
    write_table(TABLES["labelled"], "d/b.csv")
    where = get_suggested_where("d")
    Path("job.toml").write_text(
        f'out = "o"\n[defaults]\nsource = "d"\nx = "x"\ny = "y"\n[fits.a]\nwhere = "{where}"\n[fits.b]\nby = "store"'
    )
    with pytest.raises(groupfit.JobError, match=r"b: .*b\.csv has subtotals") as caught:
        groupfit.run("job.toml")
    assert caught.value.results["a"].fits["n"][0] == 9
