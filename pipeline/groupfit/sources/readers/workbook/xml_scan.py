"""Properties of a sheet that calamine doesn't report, read from the workbook's XML.

- .xlsx: uncalculated formulas, and the extent of the cells. calamine allocates the whole bounding box of a sheet's
  cells, so a sparse sheet is first compacted by removing wide gaps of empty rows and columns.
- .ods: merged cells.

Row and column indexes are 0-based.
"""

import io
import posixpath
import re
import zipfile
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple
from xml.etree import ElementTree

import polars as pl

from groupfit.sources.readers.workbook.patches import replace_zip_member

MAX_KEPT_GAP = 64  # consecutive empty rows or columns that compaction keeps
MAX_DENSE_CELLS = 1 << 20  # a bounding box of this size never needs compaction
FORMULA_CELL = (
    r"<(?:\w+:)?c(?<attributes>\s[^>]*)>\s*<(?:\w+:)?f\b(?:[^>]*/>|[^>]*>[^<]*</[^>]*>)\s*"
    r"(?:<(?:\w+:)?(?:v|is)\b[^>]*>(?<value>[^<]*))?"
)
# Both match whole sections of CDATA too, with empty groups. Only there can a cell's text contain "<".
CDATA = rb"(?s:<!\[CDATA\[.*?\]\]>)|"
ROW_OR_CELL_TAG = re.compile(CDATA + rb"<(?:\w+:)?(row|c)(?=[\s/>])")
REFERENCE = re.compile(CDATA + rb"""(<(?:\w+:)?(?:row|c)(?:\s[^>]*?)??\sr\s*=\s*["'])([A-Z]{0,3})([0-9]+)""")
TAG_WITHOUT_REFERENCE = r"<(?:\w+:)?(?:row|c)(?:\s+(?:[^\s=>r][^\s=>]*|r[^\s=>]+)\s*=\s*(?:\"[^\"]*\"|'[^']*'))*\s*/?>"
ODS_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


class MergedRange(NamedTuple):
    """The rows of a merged range, in its first column."""

    column: int
    top: int
    bottom: int


class SheetMarkup(NamedTuple):
    """The properties of one sheet that are read from its XML."""

    merges: list[MergedRange] | None = None  # None if they must be read with calamine
    uncalculated_cells: tuple[tuple[int, int], ...] = ()  # (row, column) of each formula without a result
    compacted_workbook: bytes | None = None  # the workbook to load a sparse sheet from
    row_mapping: dict[int, int] | None = None  # from the original to the compacted index of each non-empty row
    column_mapping: dict[int, int] | None = None  # the same for columns


def read_sheet_markup(content: bytes, sheet: str) -> SheetMarkup:
    """Return the markup of `sheet` in a workbook of any format. It is empty for the binary formats."""
    if not content.startswith(b"PK"):
        return SheetMarkup()
    with zipfile.ZipFile(io.BytesIO(content)) as package:
        names = {name.lower(): name for name in package.namelist()}  # member names are case-insensitive
        if "xl/workbook.xml" in names:
            return _read_xlsx_markup(content, package, names, sheet)
        if "content.xml" in names:
            return SheetMarkup(list(_find_ods_merges(package.read(names["content.xml"]), sheet)))
    return SheetMarkup()


def _read_xlsx_markup(content: bytes, package: zipfile.ZipFile, names: dict[str, str], sheet: str) -> SheetMarkup:
    workbook = ElementTree.fromstring(package.read(names["xl/workbook.xml"]))
    relationships = ElementTree.fromstring(package.read(names["xl/_rels/workbook.xml.rels"]))
    entry = next(entry for entry in workbook.iterfind("{*}sheets/{*}sheet") if entry.get("name") == sheet)
    relationship_id = next(value for name, value in entry.items() if name.endswith("}id"))
    target = next(
        relationship.attrib["Target"] for relationship in relationships if relationship.get("Id") == relationship_id
    )
    path = posixpath.normpath(posixpath.join("" if target.startswith("xl/") else "xl", target)).lstrip("/")
    xml = package.read(path := names[path.lower()])

    is_stale = any(settings.get("fullCalcOnLoad") in ("1", "true") for settings in workbook.iterfind("{*}calcPr"))
    markup = SheetMarkup(_find_xlsx_merges(xml), _find_uncalculated_cells(xml, is_stale))
    if not _is_sparse(xml):
        return markup
    xml = _add_missing_references(xml)
    references = [(letters, row) for _, letters, row in REFERENCE.findall(xml) if row]
    rows = _compact_indexes(int(row) - 1 for _, row in references)
    columns = _compact_indexes(
        _parse_column_letters(letters.decode()) for letters in {letters for letters, _ in references} if letters
    )

    def remap_reference(reference: re.Match[bytes]) -> bytes:
        start, letters, row = reference.groups()
        if not row:
            return reference[0]
        column = _format_column_letters(columns[_parse_column_letters(letters.decode())]) if letters else ""
        return b"%s%s%d" % (start, column.encode(), rows[int(row) - 1] + 1)

    compacted_workbook = replace_zip_member(content, path, REFERENCE.sub(remap_reference, xml))
    return markup._replace(compacted_workbook=compacted_workbook, row_mapping=rows, column_mapping=columns)


def _add_missing_references(xml: bytes) -> bytes:
    """Return the XML with an `r` attribute on every row and cell. One without it directly follows the previous one."""
    if not pl.Series([xml.decode(errors="replace")]).str.contains(TAG_WITHOUT_REFERENCE).item():
        return xml
    row_number, column_index = 0, -1

    def add_reference(tag: re.Match[bytes]) -> bytes:
        nonlocal row_number, column_index
        if not tag[1]:
            return tag[0]
        is_row, reference = tag[1] == b"row", REFERENCE.match(xml, tag.start())
        if reference:
            row_number, column_index = int(reference[3]), _parse_column_letters(reference[2].decode())
            return tag[0]
        row_number, column_index = (row_number + 1, -1) if is_row else (row_number, column_index + 1)
        return b'%s r="%s%d"' % (tag[0], b"" if is_row else _format_column_letters(column_index).encode(), row_number)

    return ROW_OR_CELL_TAG.sub(add_reference, xml)


def _find_xlsx_merges(xml: bytes) -> list[MergedRange]:
    ranges = re.findall(
        rb"""mergeCell\s+ref=["']([A-Z]+)([0-9]+):[A-Z]+([0-9]+)""", xml[max(0, xml.rfind(b"sheetData>")) :]
    )
    return [
        MergedRange(_parse_column_letters(letters.decode()), int(top) - 1, int(bottom) - 1)
        for letters, top, bottom in ranges
    ]


def _find_uncalculated_cells(xml: bytes, is_stale: bool) -> tuple[tuple[int, int], ...]:
    """Return (row, column) of each formula without a saved result.

    Most libraries save no value for a formula, but xlsxwriter saves 0. So if the workbook requests recalculation on
    load (`is_stale`), a column whose formulas are all 0 counts too.
    """
    if b"</f>" not in xml and b":f>" not in xml:
        return ()
    attributes, value = pl.col("attributes"), pl.col("value")
    cells = pl.Series([_add_missing_references(xml).decode(errors="replace")]).str.extract_all(FORMULA_CELL).explode()
    formulas = cells.str.extract_groups(FORMULA_CELL).struct.unnest()
    formulas = formulas.with_columns(
        letters=attributes.str.extract(r"""\br=["']([A-Z]+)"""),
        row=attributes.str.extract(r"""\br=["'][A-Z]+([0-9]+)""").cast(pl.Int64),
    )
    has_text_result = attributes.str.contains(r"""\bt=["'](?:str|inlineStr)""")  # an empty result is valid for these
    lacks_value = value.is_null() | ((value == "") & ~has_text_result)
    is_placeholder = pl.lit(is_stale) & (value == "0").all().over("letters")
    positions = formulas.filter(lacks_value | is_placeholder).select("row", "letters").drop_nulls()
    return tuple((row - 1, _parse_column_letters(letters)) for row, letters in positions.iter_rows())


def _is_sparse(xml: bytes) -> bool:
    """Return whether the bounding box of a sheet's cells may take far more memory than the cells themselves."""
    wide_letters = set(re.findall(rb""" r=["']([A-Z]{2,3})""", xml))
    width = max((_parse_column_letters(letters.decode()) + 1 for letters in wide_letters), default=26)
    return _find_last_row_number(xml) * width > MAX_DENSE_CELLS + len(xml) // 4


def _find_last_row_number(xml: bytes) -> int:
    """Return the row number in the last `r` attribute of a row or a cell, or 0 if there is none."""
    end = xml.rfind(b"sheetData>")
    for start in (max(0, end - 4096), 0):  # the tail nearly always has one
        if row_numbers := [row for _, _, row in REFERENCE.findall(xml, start, end) if row]:
            return int(row_numbers[-1])
    return 0


def _compact_indexes(indexes: Iterable[int]) -> dict[int, int]:
    """Map row or column `indexes` to new ones, with each gap wider than MAX_KEPT_GAP reduced to one empty index."""
    sorted_indexes = sorted(set(indexes))
    steps = (2 if after - before > MAX_KEPT_GAP else after - before for before, after in pairwise([0, *sorted_indexes]))
    return dict(zip(sorted_indexes, accumulate(steps), strict=True))


def _parse_column_letters(letters: str) -> int:
    return sum((ord(letter) - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters))) - 1


def _format_column_letters(index: int) -> str:
    return (_format_column_letters(index // 26 - 1) if index >= 26 else "") + chr(ord("A") + index % 26)


def _find_ods_merges(xml: bytes, sheet: str) -> Iterator[MergedRange]:
    if b"number-rows-spanned" not in xml:
        return
    tables = ElementTree.fromstring(xml).iter(f"{ODS_TABLE}table")
    table = next(table for table in tables if table.get(f"{ODS_TABLE}name") == sheet)
    row = 0
    for cells in table.iter(f"{ODS_TABLE}table-row"):
        column = 0
        for cell in cells:
            yield MergedRange(column, row, row + int(cell.get(f"{ODS_TABLE}number-rows-spanned", 1)) - 1)
            column += int(cell.get(f"{ODS_TABLE}number-columns-repeated", 1))
        row += int(cells.get(f"{ODS_TABLE}number-rows-repeated", 1))
