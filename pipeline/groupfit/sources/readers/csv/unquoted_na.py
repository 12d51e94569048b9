"""Missing values from R's write.csv, which quotes all text but not NA, so that a quoted "NA" can be Namibia."""

import re
from collections.abc import Callable

import polars as pl

from groupfit.sources.columns import PARSED_ROLES
from groupfit.sources.requirements import ColumnMatch


def find_fields_with_na(frame: pl.DataFrame, data: bytes, match: ColumnMatch) -> list[str]:
    """Return the model's text fields that contain NA in `frame`, if `data`, from which it was parsed, has quotes."""
    if b'"' not in data:
        return []
    fields = {str(field) for use, field in match.columns if use.role not in (*PARSED_ROLES, "carried")}
    return [field for field in fields if frame[field].dtype == pl.String and (frame[field] == "NA").any()]


def nullify_unquoted_na(
    frame: pl.DataFrame, data: bytes, match: ColumnMatch, parse: Callable[[bytes], pl.DataFrame | None]
) -> pl.DataFrame:
    """Replace each unquoted NA with null, in the fields whose other text is quoted. `frame` is `parse(data)`."""
    fields = [field for field in find_fields_with_na(frame, data, match) if _is_always_quoted(frame[field], data)]
    if not fields:
        return frame
    # The parser drops quotes, so a quoted NA is parsed again under another value.
    unquoted = parse(data.replace(b'"NA"', b'"NA_"')) if b'"NA"' in data else frame
    if unquoted is None:
        return frame
    return frame.with_columns(frame[field].set(unquoted[field].eq_missing("NA"), None) for field in fields)


def _is_always_quoted(values: pl.Series, data: bytes) -> bool:
    """Return whether `data` quotes the first of `values` that needs no quotes."""
    words = values.filter(values.str.contains(r"^\w+$") & (values != "NA"))
    return len(words) > 0 and re.search(b'"' + re.escape(words[0].encode()) + b'"(?!")', data) is not None
