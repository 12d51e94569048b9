"""Export of data frames to Parquet, CSV, TSV, Markdown or Excel, chosen by file extension. Text is always escaped."""

import io
import re
from collections.abc import Iterable, Iterator
from datetime import date
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
lazy from xlsxwriter import Workbook

from groupfit.errors import DataError, UsageError, escape_unprintable, require_extra
from groupfit.results.parquet_writer import TableWriter
from groupfit.runtime.formatting import format_temporal, is_infinite_date
from groupfit.runtime.scratch import create_scratch_directory

FORMULA_PATTERN = r"(?s)^(\s*(?:=|[-+@].*[(|!]))"  # a spreadsheet may strip leading whitespace
# Characters that Markdown parses as markup, math or a link. An underscore inside a word is literal.
MARKDOWN_SPECIAL_PATTERN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
SEPARATORS = {".csv": ",", ".tsv": "\t"}
UNSUPPORTED_SUFFIXES = (
    ".gz",
    ".zst",
    ".zip",
    ".txt",
    ".json",
    ".jsonl",
    ".ndjson",
    ".xls",
    ".xlsm",
    ".ods",
    ".arrow",
    ".feather",
)
MAX_SHEET_ROWS, MAX_SHEET_COLUMNS, MAX_CELL_LENGTH, MAX_CELL_DIGITS = 1 << 20, 1 << 14, 32_767, 15
MIN_CELL_DATE = date(1900, 3, 1)  # Excel has no days before 1900, and counts a 29 February in that year
MAX_CELL_NUMBER = 9.99999999999999e307
MAX_DAYS = 73_048_500  # from 1970: 200,000 years. polars panics when it formats a year over 262,142
TICKS_PER_DAY = {"day": 1, "ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}
WIDE_INTEGERS = pl.col(pl.Int128, pl.UInt128)  # Arrow and Parquet have no such types
CELL_NUMBER_FORMATS = {pl.Date: "yyyy-mm-dd", pl.Datetime: "yyyy-mm-dd hh:mm:ss", pl.Time: "hh:mm:ss"}


def is_flat_format(name: str) -> bool:
    """Return whether the file `name` is text or Excel, which lack nested types, rather than Parquet.

    Raise UsageError for the extension of an unsupported format.
    """
    if name.lower().endswith(UNSUPPORTED_SUFFIXES):
        raise UsageError(f"--out must name a .parquet, .csv, .tsv, .md or .xlsx file; got {name}.")
    if name.lower().endswith(".xlsx"):
        require_extra("excel", "A workbook", "xlsxwriter")
    return name.lower().endswith((*SEPARATORS, ".md", ".xlsx"))


def export_frames(frames: Iterable[pl.DataFrame], name: str, path: Path) -> None:
    """Write one or more frames to `path`, in the format given by the extension of `name`."""
    frames = map(_validate_no_objects, frames)
    if not is_flat_format(name):
        with TableWriter(path, store_arrow_schema=True) as writer:
            for frame in frames:
                table = frame.with_columns(map(_cast_to_decimal, frame.select(WIDE_INTEGERS))).to_arrow()
                _validate_no_empty_structs(table.schema)
                writer.append_table(table)
    elif separator := SEPARATORS.get(Path(name).suffix.lower()):
        with path.open("w", encoding="utf-8", newline="") as file:
            file.writelines(format_csv(map(_cast_to_flat_types, frames), separator))
    elif name.lower().endswith(".md"):
        with path.open("w", encoding="utf-8") as file:
            file.writelines(format_markdown(map(_cast_to_flat_types, frames)))
    else:
        with create_scratch_directory() as scratch_directory:
            content = _build_workbook(map(_cast_to_flat_types, frames), scratch_directory)
        path.write_bytes(content)


def format_csv(frames: Iterator[pl.DataFrame], separator: str = ",") -> Iterator[str]:
    """Yield `frames` as CSV, with an apostrophe before any text that a spreadsheet would evaluate as a formula."""
    first_frame = next(frames)
    header = pl.DataFrame({str(index): [name] for index, name in enumerate(first_frame.columns)})
    for frame in chain([header, first_frame], frames):
        escaped = [column.str.replace(FORMULA_PATTERN, "'$1") for column in frame if column.dtype == pl.String]
        yield frame.with_columns(escaped).write_csv(include_header=False, separator=separator)


def format_markdown(frames: Iterator[pl.DataFrame]) -> Iterator[str]:
    """Yield `frames` as a GitHub Markdown table, with floats rounded to six significant digits."""

    def format_row(cells: Iterable[Any]) -> str:
        texts = ("NULL" if cell is None else f"{cell:.6g}" if isinstance(cell, float) else str(cell) for cell in cells)
        return (
            "| "
            + " | ".join(MARKDOWN_SPECIAL_PATTERN.sub(r"\\\g<0>", escape_unprintable(text)) for text in texts)
            + " |\n"
        )

    first_frame = next(frames)
    yield format_row(first_frame.columns) + format_row(
        "---:" if dtype.is_numeric() else "---" for dtype in first_frame.dtypes
    )
    for frame in chain([first_frame], frames):
        yield from map(format_row, to_display_rows(frame))


def to_display_rows(frame: pl.DataFrame) -> list[tuple[Any, ...]]:
    """Return the rows as tuples, with temporal values as text because Python's types drop nanoseconds."""
    columns = [
        format_temporal(column).str.replace(r"\.0+(\+|$)", "$1") if column.dtype.is_temporal() else column
        for column in frame
    ]
    return list(zip(*(column.to_list() for column in columns), strict=True))


def validate_date_range(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame`, or raise DataError if it has a date that polars can't format: infinite, or beyond MAX_DAYS."""
    for column in frame.select(pl.col(pl.Date), pl.col(pl.Datetime)):
        days = column.to_physical() // TICKS_PER_DAY[getattr(column.dtype, "time_unit", "day")]
        if is_infinite_date(column).any():
            problem = "an infinite date"
        elif not days.is_between(-MAX_DAYS, MAX_DAYS).all():
            problem = "a date over 200,000 years from 1970"
        else:
            continue
        raise DataError(f'Column "{column.name}" has {problem}. Cast it to varchar, or set --out to a .parquet file.')
    return frame


def _validate_no_objects(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame`, or raise DataError if a column holds Python objects, of which Arrow keeps only the addresses."""
    for name, dtype in frame.schema.items():
        if dtype == pl.Object:
            raise DataError(f'Column "{name}" holds Python objects, which can\'t be saved. Drop it or convert it.')
    return frame


def _validate_no_empty_structs(schema: pa.Schema) -> None:
    """Raise DataError if a column of `schema` contains a struct without fields, which Parquet can't store."""

    def has_empty_struct(data_type: pa.DataType) -> bool:
        data_type = getattr(data_type, "storage_type", data_type)
        children = [data_type.field(index).type for index in range(data_type.num_fields)]
        return any(map(has_empty_struct, children)) if children else bool(pa.types.is_struct(data_type))

    for name, data_type in zip(schema.names, schema.types, strict=True):
        if has_empty_struct(data_type):
            raise DataError(f'Column "{name}" has a struct without fields, which Parquet can\'t store. Drop it.')


def _cast_to_decimal(integers: pl.Series) -> pl.Series:
    """Return 128-bit `integers` as decimals, or raise DataError if one has over 38 digits."""
    try:
        return integers.cast(pl.Decimal(38, 0))
    except pl.exceptions.InvalidOperationError:
        raise DataError(
            f'Column "{integers.name}" has an integer of over 38 digits. Set --out to a .csv file.'
        ) from None


def _cast_to_flat_types(frame: pl.DataFrame) -> pl.DataFrame:
    """Cast `frame` to the types of CSV and Excel. Raise DataError for a nested or binary column."""
    frame = frame.with_columns(column.ext.storage() for column in frame if isinstance(column.dtype, pl.BaseExtension))
    for name, dtype in frame.schema.items():
        if dtype.is_nested() or dtype == pl.Binary:
            raise DataError(
                f'Column "{name}" has type {dtype}, which only Parquet supports. Set --out to a .parquet file.'
            )
    categoricals = [column.cast(pl.String) for column in frame if isinstance(column.dtype, pl.Categorical | pl.Enum)]
    return validate_date_range(frame).with_columns(*categoricals, pl.col(pl.Duration).dt.to_string("iso"))


def _build_workbook(frames: Iterator[pl.DataFrame], scratch_directory: Path) -> bytes:
    """Return the bytes of a one-sheet workbook. A column that Excel can't store exactly is written as text."""
    rows = next(frames)
    while len(rows) < MAX_SHEET_ROWS and (frame := next(frames, None)) is not None:
        rows = pl.concat([rows, frame])
    if len(rows) >= MAX_SHEET_ROWS or rows.width > MAX_SHEET_COLUMNS:
        raise DataError(
            f"The table exceeds Excel's limit of {MAX_SHEET_ROWS - 1:,} rows and {MAX_SHEET_COLUMNS:,} columns. "
            "Set --out to a .csv or .parquet file."
        )
    rows = rows.with_columns(
        format_temporal(column) if column.dtype == pl.Time else column.cast(pl.String)  # a cast drops a time's fraction
        for column in rows
        if not _is_exact_in_excel(column)
    )
    content = io.BytesIO()
    with Workbook(
        content, {"nan_inf_to_errors": True, "constant_memory": True, "tmpdir": scratch_directory}
    ) as workbook:
        sheet = workbook.add_worksheet()
        sheet.add_write_handler(str, _write_text)
        for index, dtype in enumerate(rows.dtypes):
            number_format = CELL_NUMBER_FORMATS.get(type(dtype))
            sheet.set_column(
                index,
                index,
                20 if number_format else 12,
                number_format and workbook.add_format({"num_format": number_format}),
            )
        sheet.freeze_panes(1, 0)
        for row_index, row in enumerate(chain([rows.columns], rows.iter_rows())):
            if sheet.write_row(row_index, 0, row):  # an error code: the row's remaining cells were skipped
                raise DataError(
                    f"Row {row_index + 1} has a value over Excel's limit of {MAX_CELL_LENGTH:,} characters per cell. "
                    "Set --out to a .csv or .parquet file."
                )
    return content.getvalue()


def _is_exact_in_excel(column: pl.Series) -> bool:
    """Return whether Excel stores `column` exactly: 15 digits, milliseconds, from March 1900, and no time zone."""
    dtype = column.dtype
    if dtype.is_integer():
        return not (column.cast(pl.Float64).abs() >= 10**MAX_CELL_DIGITS).any()
    if dtype == pl.Float64:
        return not (column.is_finite() & (column.abs() > MAX_CELL_NUMBER)).any()
    if dtype.is_decimal():
        digits = column.cast(pl.String).str.replace(".", "", literal=True).str.strip_chars("-0")
        return not (digits.str.len_bytes() > MAX_CELL_DIGITS).any()
    if dtype in (pl.Date, pl.Datetime) and not column.cast(pl.Date).is_between(MIN_CELL_DATE, date.max).all():
        return False
    if dtype in (pl.Time, pl.Datetime):
        return not (getattr(dtype, "time_zone", None) or (column.dt.nanosecond() % 10**6 != 0).any())
    return True


def _write_text(sheet: Any, row: int, column: int, text: str, *_: object) -> int:
    """Write `text` literally. By default xlsxwriter interprets formulas, URLs and its own rich-text markup."""
    if text.startswith("<r>"):
        return int(sheet.write_rich_string(row, column, "<", "r", text[2:]))
    return int(sheet.write_string(row, column, text))
