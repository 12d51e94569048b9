"""Edits to an in-memory copy of a workbook, for cells whose value calamine would lose.

- .xlsx and .xls: a cell in a time format such as h:mm is read modulo 24 hours if negative, and as a date from 24 hours.
  In the elapsed format [h]:mm:ss it is read as an exact duration.
- .ods: an error cell is read as its placeholder value, which is 0 or empty.
"""

import io
import re
import struct
import zipfile
from xml.etree import ElementTree

ELAPSED_FORMAT_ID = 46
BUILTIN_TIME_FORMAT_IDS = {18, 19, 20, 21, 45, 47}
FORMAT_LITERAL = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]')  # text, padding, a colour or a locale

BIFF8_GLOBALS_BOF = b"\x09\x08\x10\x00\x00\x06\x05\x00"
BIFF_FORMAT, BIFF_XF, BIFF_EOF = 0x041E, 0x00E0, 0x000A

ODS_CELL = re.compile(
    rb'<table:table-cell(?P<attributes>\s(?:[^>"/]++|"[^"]*+")*+)>\s*'
    rb"(?:<office:annotation\b.*?</office:annotation>\s*)?+<text:p\b[^>]*>(?P<text>[^<]*)",
    re.DOTALL,
)
ODS_ERROR_TEXT = re.compile(rb"#N/A|#[A-Z/0]+[!?]|Err:[0-9]+")
ODS_ERROR_TYPE = b'value-type="error"'
ODS_VALUE_ATTRIBUTE = re.compile(rb'\s(?:office|calcext):[\w-]+="[^"]*"')


def patch_workbook(content: bytes) -> bytes:
    """Return the patched workbook, or `content` itself if it needs no patch."""
    if not content.startswith(b"PK"):
        return _patch_xls_time_formats(content)
    with zipfile.ZipFile(io.BytesIO(content)) as package:
        for name in package.namelist():
            patch = {"xl/styles.xml": _patch_xlsx_time_formats, "content.xml": _patch_ods_errors}.get(name.lower())
            if patch and (patched := patch(xml := package.read(name))) != xml:
                return replace_zip_member(content, name, patched)
    return content


def replace_zip_member(content: bytes, name: str, member: bytes) -> bytes:
    """Return a copy of a zip archive in which `name` contains `member`. No other member is decompressed."""
    copy = io.BytesIO(content)
    with zipfile.ZipFile(copy, "a") as package:
        package.filelist.remove(package.NameToInfo.pop(name))
        package.writestr(name, member)
    return copy.getvalue()


def _is_time_format(format_id: int, custom_formats: dict[int, str]) -> bool:
    """Return whether a number format shows a time without a date."""
    if format_id not in custom_formats:
        return format_id in BUILTIN_TIME_FORMAT_IDS
    symbols = FORMAT_LITERAL.sub("", custom_formats[format_id].lower())
    return bool(re.search("h.*m|m.*s|^h+( am/pm)?$", symbols) and not re.search("[dy]", symbols))


def _patch_xlsx_time_formats(xml: bytes) -> bytes:
    styles = ElementTree.fromstring(xml)
    custom_formats = {
        int(entry.get("numFmtId", 0)): entry.get("formatCode", "") for entry in styles.iterfind("{*}numFmts/{*}numFmt")
    }
    cell_styles = styles.iterfind("{*}cellXfs/{*}xf")
    time_styles = [style for style in cell_styles if _is_time_format(int(style.get("numFmtId", 0)), custom_formats)]
    for style in time_styles:
        style.set("numFmtId", str(ELAPSED_FORMAT_ID))
    return ElementTree.tostring(styles, encoding="utf-8") if time_styles else xml


def _patch_xls_time_formats(content: bytes) -> bytes:
    """Patch the XF records. They are near the start of the workbook stream, whose sectors are consecutive there."""
    patched, custom_formats = bytearray(content), dict[int, str]()
    offset = content.find(BIFF8_GLOBALS_BOF)
    while 0 <= offset <= len(content) - 4:
        record_type, size = struct.unpack_from("<HH", content, offset)
        record = content[offset + 4 : offset + 4 + size]
        if record_type == BIFF_EOF:
            break
        if record_type == BIFF_FORMAT and len(record) > 5:  # id, length, a flag for UTF-16, the format code
            encoding = "utf-16-le" if record[4] & 1 else "latin-1"
            custom_formats[int.from_bytes(record[:2], "little")] = record[5:].decode(encoding, "replace")
        if record_type == BIFF_XF and _is_time_format(int.from_bytes(record[2:4], "little"), custom_formats):
            patched[offset + 6 : offset + 8] = ELAPSED_FORMAT_ID.to_bytes(2, "little")
        offset += 4 + size
    return content if patched == content else bytes(patched)


def _patch_ods_errors(xml: bytes) -> bytes:
    """Turn each error cell into a text cell with its error code. OpenOffice marks one only by its displayed text."""
    if ODS_ERROR_TYPE not in xml and not ODS_ERROR_TEXT.search(xml):
        return xml

    def patch_cell(cell: re.Match[bytes]) -> bytes:
        attributes = cell["attributes"]
        if ODS_ERROR_TYPE not in attributes and not ODS_ERROR_TEXT.fullmatch(cell["text"]):
            return cell[0]
        return cell[0].replace(attributes, ODS_VALUE_ATTRIBUTE.sub(b"", attributes) + b' office:value-type="string"', 1)

    return ODS_CELL.sub(patch_cell, xml)
