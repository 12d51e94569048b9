"""Workbooks: merged cells, time formats, formulas, error cells and sparse sheets."""

import re
import resource
import zipfile
from datetime import date, datetime, time, timedelta
from pathlib import Path

import openpyxl
import pytest
import xlsxwriter
import xlwt

import groupfit

TABLE = [["g", "x", "y"], ["a", 1, 3], ["a", 2, 5], ["a", 4, 9], ["b", 1, 4], ["b", 3, 10]]
EXPECTED_LINES = [("a", 3, pytest.approx(2)), ("b", 2, pytest.approx(3))]


def fit_lines(source="a.xlsx", **options):
    return groupfit.fit(source, x="x", y="y", by="g", **options).fits.select("g", "n", "slope").rows()


def save_with_xlsxwriter(rows, edit=lambda workbook, sheet: None, top=0, left=0, **options):
    with xlsxwriter.Workbook("a.xlsx", options) as workbook:
        sheet = workbook.add_worksheet("data")
        for row_index, row in enumerate(rows):
            sheet.write_row(top + row_index, left, row)
        edit(workbook, sheet)


def save_with_openpyxl(rows, *merges):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for cells in merges:
        workbook.active.merge_cells(cells)
    workbook.save("a.xlsx")


def save_merged_xlsx():
    save_with_openpyxl([[], [None, "Title\nof two lines"], *([None, *row] for row in TABLE)], "B2:D2", "B4:B6", "B7:B8")


def save_merged_xls():
    workbook = xlwt.Workbook()
    sheet = workbook.add_sheet("data", cell_overwrite_ok=True)
    for row_index, row in enumerate(TABLE, 2):
        for column_index, value in enumerate(row, 1):
            sheet.write(row_index, column_index, value)
    sheet.write_merge(3, 5, 1, 1, "a")
    sheet.write_merge(6, 7, 1, 1, "b")
    workbook.save("a.xls")


def format_ods_cell(value):
    """Return the XML of a cell. `value` is text, a number, a pair of XML attributes and text, or None if covered."""
    match value:
        case None:
            return "<table:covered-table-cell/>"
        case str():
            attributes, text = 'office:value-type="string"', value
        case (attributes, text):
            pass
        case _:
            attributes, text = f'office:value-type="float" office:value="{value}"', value
    return f"<table:table-cell {attributes}><text:p>{text}</text:p></table:table-cell>"


def save_ods(rows):
    """Write `rows` to a.ods, starting at cell C3."""
    margin = '<table:table-cell table:number-columns-repeated="2"/>'
    body = "".join(f"<table:table-row>{margin}{''.join(map(format_ods_cell, row))}</table:table-row>" for row in rows)
    namespaces = " ".join(
        f'xmlns:{prefix}="urn:oasis:names:tc:opendocument:xmlns:{prefix}:1.0"' for prefix in ("office", "table", "text")
    )
    with zipfile.ZipFile("a.ods", "w") as package:
        package.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        package.writestr(
            "META-INF/manifest.xml", '<manifest xmlns="urn:oasis:names:tc:opendocument:xmlns:manifest:1.0"/>'
        )
        package.writestr(
            "content.xml",
            f"<office:document-content {namespaces} "
            'xmlns:calcext="urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0">'
            '<office:body><office:spreadsheet><table:table table:name="data">'
            f'<table:table-row table:number-rows-repeated="2"><table:table-cell/></table:table-row>{body}'
            "</table:table></office:spreadsheet></office:body></office:document-content>",
        )


def save_merged_ods():
    a, b = ((f'office:value-type="string" table:number-rows-spanned="{n}"', key) for key, n in (("a", 3), ("b", 2)))
    save_ods([[key, *row[1:]] for key, row in zip(["g", a, None, None, b, None], TABLE, strict=True)])


@pytest.mark.parametrize(
    ("name", "save"), [("a.xlsx", save_merged_xlsx), ("a.xls", save_merged_xls), ("a.ods", save_merged_ods)]
)
def test_merged_key_fills_all_its_rows(name, save):
    save()
    assert fit_lines(name) == EXPECTED_LINES


def test_merged_x_is_filled_but_merged_y_and_header_are_not():
    rows = [TABLE[0], [], ["a", 1, 2], ["a", None, 4], ["a", 2, 5], ["a", 3, None], [None, 3, 7]]
    save_with_openpyxl(rows, "A1:A2", "B3:B4", "C5:C6")
    fits = groupfit.fit("a.xlsx", x="x", y="y", by="g").fits
    assert set(fits.select("g", "n", "n_dropped").rows()) == {("a", 3, 1), (None, 1, 0)}
    save_merged_xlsx()
    assert fit_lines(first_line=6) == [("a", 2, pytest.approx(2)), EXPECTED_LINES[1]]


def save_serials(name, number_format, rows, date_1904=False):
    """Write the columns t and y to a.xlsx or a.xls, with t in `number_format`."""
    if name == "a.xlsx":
        workbook = xlsxwriter.Workbook(name, {"date_1904": date_1904})
        sheet, style = workbook.add_worksheet(), workbook.add_format({"num_format": number_format})
    else:
        workbook = xlwt.Workbook()
        workbook.dates_1904 = date_1904
        sheet, style = workbook.add_sheet("data"), xlwt.easyxf(num_format_str=number_format)
    for index, (t, y) in enumerate([("t", "y"), *rows]):
        sheet.write(index, 0, t, style)
        sheet.write(index, 1, y)
    workbook.close() if name == "a.xlsx" else workbook.save(name)


@pytest.mark.parametrize("name", ["a.xlsx", "a.xls"])
@pytest.mark.parametrize(
    ("number_format", "serial", "expected"),
    [("h:mm", 46027.25, datetime(2026, 1, 5, 6)), ("yyyy-mm-dd h:mm", 100.25, datetime(1900, 4, 9, 6))],
)
def test_timestamps_do_not_become_durations(name, number_format, serial, expected):
    save_serials(name, number_format, [(serial, 1)])
    assert groupfit.fit(name, y="y", by="(t + INTERVAL 0 DAY)").fits["(t + INTERVAL 0 DAY)"].to_list() == [expected]


@pytest.mark.parametrize("date_1904", [False, True])
@pytest.mark.parametrize(
    ("number_format", "hours"),
    [
        ("[h]:mm", [0.5, 23, 30, 1439, 1500.25, 50_000]),
        ("h:mm:ss.000", [0, 1 / 7200, 8.5, 23.75]),
        ("h:mm", [8, 24, 30]),
        ("[h]:mm", [-6, 1, 2]),
        ("[h]:mm", [1, 300_000, 400_000]),
        ("h:mm", [-30, -24, -0.25, 1, 2]),
        ("h:mm", [24, 30, 1452, 50_000]),
        ('[$-409]hh:mm "daily";[Red]-hh:mm', [-6, 1, 48]),
        ("mm:ss", [-0.01, 0.5, 25]),
    ],
)
@pytest.mark.parametrize("name", ["a.xlsx", "a.xls"])
def test_times_and_durations_count_from_zero(name, number_format, hours, date_1904):
    save_serials(name, number_format, [(hour / 24, 5 + 2 * hour) for hour in hours], date_1904)
    fits = groupfit.fit(name, x="t", y="y", time_unit="hour").fits
    assert fits.select("intercept", "slope").row(0) == pytest.approx((5, 2))
    assert groupfit.fit(name, x="y", y="t", time_unit="hour").fits["slope"][0] == pytest.approx(0.5)


def test_ods_durations_are_read_exactly():
    times = [
        (f'office:value-type="time" office:time-value="{text}"', "")
        for text in ("PT08H30M00S", "PT100H00M00S", "-PT06H00M00S")
    ]
    save_ods([["t", "y"], [times[0], 22], [times[1], 205], [times[2], -7]])
    fits = groupfit.fit("a.ods", x="t", y="y", time_unit="hour").fits
    assert fits.select("intercept", "slope").row(0) == pytest.approx((5, 2))


def test_times_work_as_keys_in_expressions_and_with_totals():
    day = date(2026, 1, 5)
    rows = [["a", day, time(8, 30), timedelta(hours=20)], ["b", day, time(14), timedelta(hours=30)]]
    save_with_openpyxl([["g", "day", "t", "d"], *rows, ["Total", None, None, timedelta(hours=50)]])
    assert groupfit.fit("a.xlsx", y="d", by="t").fits["t_key"].to_list() == ["08:30:00", "14:00:00"]
    fits = groupfit.fit("a.xlsx", y="d", by="(day + t)", where="hour(t) > 12").fits
    assert fits.select("(day + t)", "y_mean").rows() == [(datetime(2026, 1, 5, 14), 1.25)]
    assert groupfit.fit("a.xlsx", y="d", time="t", window="1h", every="1h").fits["n"].sum() == 2


def test_cells_keep_their_values():
    keys = [1e16, 1e-7, 7, True, datetime(2026, 1, 1), datetime(2026, 1, 1, 0, 0, 1), "#N/A"]
    save_with_openpyxl([["g", "y"], *([key, 1 / 3] for key in keys)])
    fits = groupfit.fit("a.xlsx", y="y", by="g").fits
    texts = ["10000000000000000", "0.0000001", "7", "true", "2026-01-01 00:00:00", "2026-01-01 00:00:01", "#N/A"]
    assert fits.select("g", "y_mean").rows() == [(text, 1 / 3) for text in sorted(texts)]


@pytest.mark.parametrize("save", [save_with_xlsxwriter, save_with_openpyxl])
@pytest.mark.parametrize("column", ["g", "x", "y", "unused"])
@pytest.mark.parametrize("first", [1, 4])
def test_uncalculated_formula_is_rejected_only_in_required_columns(save, column, first):
    rows = [[*TABLE[0], "unused"], *([*row, 1] for row in TABLE[1:])]
    for row in rows[first:]:
        row[rows[0].index(column)] = "=1+1"
    save(rows)
    if column == "unused":
        assert fit_lines() == EXPECTED_LINES
        return
    with pytest.raises(groupfit.DataError, match=f'line {first + 1}: column "{column}" has a formula that was never'):
        fit_lines()
    if first > 1:
        assert fit_lines(last_line=first) == EXPECTED_LINES[:1]


@pytest.mark.parametrize("save", [save_with_xlsxwriter, save_with_openpyxl])
def test_uncalculated_last_row_error_suggests_last_line(save):
    save([*TABLE, ["=A6", "=B6+1", "=C6+3"]])
    with pytest.raises(groupfit.DataError, match="never calculated.*last_line=6"):
        fit_lines()


def test_formula_with_saved_result_is_read():
    def edit_sheet(workbook, sheet):
        for row, y in enumerate([0, 2, 6], 1):
            sheet.write_formula(row, 2, f"=2*B{row + 1}-2", None, y)

    save_with_xlsxwriter(TABLE, edit_sheet)
    assert fit_lines() == EXPECTED_LINES
    save_with_openpyxl([*TABLE, ["b", 9, '=""']])
    rewrite_zip_member("xl/worksheets/sheet1.xml", lambda xml: xml.replace(b'<c r="C7">', b'<c r="C7" t="str">'))
    assert fit_lines() == EXPECTED_LINES


def rewrite_zip_member(part, edit):
    with zipfile.ZipFile("a.xlsx") as package:
        parts = {name: package.read(name) for name in package.namelist()}
    with zipfile.ZipFile("a.xlsx", "w") as package:
        for name, content in parts.items():
            if content := edit(content) if name == part else content:
                package.writestr(name, content)


@pytest.mark.parametrize(
    "corrupt", [lambda xml: xml[: xml.index(b"</c>")], lambda xml: b""], ids=["truncated", "absent"]
)
def test_corrupt_sheet_is_an_error_only_if_required(corrupt, caplog):
    def edit_sheet(workbook, sheet):
        workbook.add_worksheet("notes").write(0, 0, 1)
        chart = workbook.add_chart({"type": "bar"})
        chart.add_series({"values": "=data!$B$2:$B$4"})
        workbook.add_chartsheet().set_chart(chart)

    save_with_xlsxwriter(TABLE, edit_sheet)
    rewrite_zip_member("xl/worksheets/sheet2.xml", corrupt)
    assert fit_lines() == EXPECTED_LINES
    assert 'sheet "notes" is corrupt' in caplog.text
    for options in ({"sheet": "notes"}, {"weights": "w"}):
        with pytest.raises(groupfit.DataError, match='sheet "notes" is corrupt'):
            fit_lines(**options)


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["XFD1048576", "F1048576", "XFD2000"])
@pytest.mark.parametrize("where", ["same sheet", "other sheet"])
def test_sparse_sheet_is_read_within_memory_limit(cell, where, cli):
    def edit_sheet(workbook, sheet):
        sheet.merge_range("A2:A4", "a")
        other = sheet if where == "same sheet" else workbook.add_worksheet()
        other.write("E1", "Notes" if other is not sheet else None)
        other.write(cell, "stray")

    save_with_xlsxwriter([*TABLE, ["Total", None, 31]], edit_sheet)
    limit_memory = lambda: resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))  # noqa: E731
    cli("fit", "a.xlsx", "--x", "x", "--y", "y", "--by", "g", "--threads", "1", "--out", "out", preexec_fn=limit_memory)
    assert groupfit.load("out").fits.select("g", "n", "slope").rows() == EXPECTED_LINES


def test_sparse_sheet_error_has_original_line_number():
    save_with_xlsxwriter(
        TABLE, lambda workbook, sheet: sheet.write_row(999_999, 200, ["b", 5, "much"]), top=100, left=200
    )
    with pytest.raises(groupfit.DataError, match='line 1000000: column "y" holds "much"'):
        fit_lines()
    assert fit_lines(last_line=106) == EXPECTED_LINES


@pytest.mark.parametrize(
    "attributes",
    [
        'office:value-type="string" office:string-value="" calcext:value-type="error"',
        'office:value-type="float" office:value="0" calcext:value-type="error"',
        'office:value-type="float" office:value="0"',
        'office:value-type="string" office:string-value=""',
        "",
    ],
)
def test_ods_error_cells_are_read_as_their_error_code(attributes):
    def save_with_error(code):
        save_ods([*TABLE, ["b", 5, (f'table:formula="of:=1/0" {attributes}', code)]])

    for code in ("#DIV/0!", "Err:502"):
        save_with_error(code)
        with pytest.raises(groupfit.DataError, match=f'line 9: column "y" holds "{code}"'):
            fit_lines("a.ods")
        assert fit_lines("a.ods", na=code) == EXPECTED_LINES
    save_with_error("#N/A")
    assert fit_lines("a.ods") == EXPECTED_LINES


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [("PK\tx\ty\né\t1\t2\n", r"is a text file.*\.csv"), ("\n<table><tr><td>é", r"is an HTML or XML text file.*\.xlsx")],
)
def test_text_file_named_xls_is_reported_as_text(text, expected, encoding):
    Path("a.xls").write_text(text, encoding=encoding)
    with pytest.raises(groupfit.DataError, match=expected):
        fit_lines("a.xls")


@pytest.mark.parametrize("is_cdata", [False, True])
def test_far_cell_does_not_alter_text_that_resembles_a_reference(is_cdata):
    key = '<c r="ZZ900000"/>' if is_cdata else 'Pearson r="ZZ900000"'
    rows = [TABLE[0], *([key if row[0] == "a" else "b", *row[1:]] for row in TABLE[1:])]
    save_with_xlsxwriter(rows, lambda workbook, sheet: sheet.write("XFD2000", key), constant_memory=True)
    if is_cdata:
        cdata = f"<![CDATA[{key}]]>".encode()
        rewrite_zip_member("xl/worksheets/sheet1.xml", lambda xml: re.sub(rb"&lt;c.*?&gt;", cdata, xml))
    assert fit_lines() == [(key, *EXPECTED_LINES[0][1:]), EXPECTED_LINES[1]]


@pytest.mark.parametrize("removed", [rb"[A-Z]*\d+", rb"[A-Z]+\d+", rb"\d+", rb"[BC]\d+"])
@pytest.mark.parametrize("save", [save_with_xlsxwriter, save_with_openpyxl])
def test_uncalculated_formula_is_found_without_references(save, removed):
    save([*TABLE, ["b", 5, "=1+1"]])
    rewrite_zip_member("xl/worksheets/sheet1.xml", lambda xml: re.sub(rb' r="%s"' % removed, b"", xml))
    with pytest.raises(groupfit.DataError, match='line 7: column "y" has a formula that was never'):
        fit_lines()
    assert fit_lines(last_line=6) == EXPECTED_LINES


def test_far_cell_keeps_the_position_of_cells_without_references():
    save_with_xlsxwriter(TABLE, lambda workbook, sheet: sheet.write_row(999_999, 100, ["b", 5, "much"]), left=100)
    rewrite_zip_member("xl/worksheets/sheet1.xml", lambda xml: re.sub(rb' r="C[XY]\d+"', b"", xml))
    with pytest.raises(groupfit.DataError, match='line 1000000: column "y" holds "much"'):
        fit_lines()
