"""Selection of a workbook's sheet, which is then read as CSV."""

import codecs
import io
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import IO, Any
from xml.etree.ElementTree import ParseError

import polars as pl
lazy import python_calamine

from groupfit.errors import DataError, GroupfitError, format_names, require_extra, summarize_error
from groupfit.runtime.logs import log
from groupfit.sources.columns import Schema
from groupfit.sources.files import SourceFile
from groupfit.sources.reader import FileFormat, Reader
from groupfit.sources.readers.csv.header import LayoutDetector
from groupfit.sources.readers.csv.reader import CsvReader, get_block_size
from groupfit.sources.readers.csv.text import CsvLayout
from groupfit.sources.readers.workbook.patches import patch_workbook
from groupfit.sources.readers.workbook.sheet import Sheet, open_workbook
from groupfit.sources.requirements import ColumnMatch

PACKAGE_ERRORS = (zipfile.BadZipFile, zlib.error, ParseError, KeyError)


class _SheetFile(SourceFile):
    """A sheet as an in-memory CSV file, whose bytes are in `data`."""

    @classmethod
    def from_sheet(cls, sheet: Sheet, workbook_file: SourceFile, display_path: str) -> _SheetFile:
        content = sheet.to_csv()
        return cls(workbook_file.path, display_path, workbook_file.label, size=len(content), data=content)

    def open(self) -> IO[bytes]:
        return io.BytesIO(self.data)


class _SheetLoadError(DataError):
    """A sheet failed to load, so its columns are unknown."""


class WorkbookFormat(FileFormat):
    extensions = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

    def create_readers(self, entries: list[tuple[SourceFile, SourceFile]]) -> Iterator[tuple[Reader, ColumnMatch]]:
        require_extra("excel", f"Reading {entries[0][0].display_path}", "python_calamine")
        for file, _ in entries:
            sheet, sheet_file, layout = self._choose_sheet(file)
            if (table := sheet.extract_table(layout, sheet_file.display_path)) is not sheet:
                sheet_file = _SheetFile.from_sheet(table, file, sheet_file.display_path)
            types: Schema = {use: pl.String() for use, _ in layout.match.columns}
            yield SheetReader([file], types, layout, get_block_size(self.engine), sheet_file=sheet_file), layout.match

    def _choose_sheet(self, file: SourceFile) -> tuple[Sheet, SourceFile, CsvLayout]:
        """Return the sheet that --sheet names, or else the only one with the required columns, its CSV and layout."""
        options = replace(self.requirements.read_options, separator=",", encoding=None)
        workbook, patched, original, names = _read_workbook(file)
        if options.sheet and options.sheet not in names:
            raise DataError(
                f'{file.display_path} has no sheet "{options.sheet}" for --sheet. Its sheets are {format_names(names)}.'
            )
        matches: dict[str, tuple[Sheet, SourceFile, CsvLayout]] = {}
        errors: list[GroupfitError] = []
        for name in [options.sheet] if options.sheet else names:
            display_path = f'{file.display_path}, sheet "{name}"'
            try:
                sheet = _load_sheet(workbook, patched, original, name, options.decimal or ".", display_path)
                sheet_file = _SheetFile.from_sheet(sheet, file, display_path)
                matches[name] = sheet, sheet_file, LayoutDetector(self.requirements, options).detect_layout(sheet_file)
            except GroupfitError as error:
                errors.append(error)
        load_errors = [error for error in errors if isinstance(error, _SheetLoadError)]
        if len(matches) == 1:
            for load_error in load_errors:
                log.warning('%s The sheet "%s" has the required columns, and is used.', load_error, *matches)
            return next(iter(matches.values()))
        if matches:
            raise DataError(
                f"{file.display_path}: the sheets {format_names(matches)} have the required columns. "
                "Choose one with --sheet."
            )
        if load_errors or len(errors) == 1:
            raise (load_errors or errors)[0]
        raise DataError(
            f"{file.display_path}: none of the sheets {format_names(names)} has the required columns. "
            "Choose one with --sheet to see which columns it lacks."
        )


@dataclass
class SheetReader(CsvReader):
    """Reads one sheet as CSV. `files` has the workbook, which is what a run records."""

    sheet_file: SourceFile = field(kw_only=True)

    @property
    def csv_files(self) -> list[SourceFile]:
        return [self.sheet_file]


def _read_workbook(file: SourceFile) -> tuple[Any, bytes, bytes, list[str]]:
    """Return calamine's workbook, its patched bytes, its original bytes, and its sheet names without chart sheets."""
    with file.open() as stream:
        original = stream.read()
    _validate_not_text(original[:1024], file.display_path)
    try:
        workbook = open_workbook(patched := patch_workbook(original))
    except (python_calamine.CalamineError, ValueError, *PACKAGE_ERRORS) as error:
        raise DataError(
            f"{file.display_path} is corrupt, encrypted or not a workbook: {summarize_error(error)}."
        ) from None
    names = [sheet.name for sheet in workbook.sheets_metadata if sheet.typ == python_calamine.SheetTypeEnum.WorkSheet]
    return workbook, patched, original, names


def _validate_not_text(head: bytes, display_path: str) -> None:
    """Raise DataError if a file that starts with `head` is text. Many programs export CSV or HTML as .xls."""
    is_utf16 = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = head.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    if "\0" in text:
        return
    if text.lstrip().startswith(("<", "MIME-Version:")):
        raise DataError(
            f"{display_path} is an HTML or XML text file, not a workbook. "
            "Open it in a spreadsheet program, and save it as .xlsx."
        )
    raise DataError(f"{display_path} is a text file, not a workbook. Rename it to end in .csv.")


def _load_sheet(
    workbook: Any, patched: bytes, original: bytes, name: str, decimal_mark: str, display_path: str
) -> Sheet:
    try:
        return Sheet.from_workbook(workbook, patched, original, name, decimal_mark)
    except (python_calamine.CalamineError, *PACKAGE_ERRORS) as error:
        raise _SheetLoadError(f"{display_path} is corrupt or too large: {summarize_error(error)}.") from None
