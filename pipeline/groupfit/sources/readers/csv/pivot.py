"""Detection of the labels of a pivot table, which appear only in the first row of each block of rows."""

from collections.abc import Iterable

import polars as pl

from groupfit.errors import DataError
from groupfit.sources.columns import KEY_ROLES
from groupfit.sources.readers.csv.text import CsvBlock, CsvLayout, decode_lines, split_rows

SAMPLE_BYTES = 1 << 11
MIN_EMPTY_CELLS = 3


def validate_block_labels(first_block: CsvBlock, layout: CsvLayout, frames: Iterable[pl.DataFrame]) -> None:
    """Raise DataError if a key or level is written once for each block, so that most rows would get an empty key.

    `frames` has the text of all the file's fields. It is read only if the start of `first_block` matches the pattern.
    """
    last_parsed_field = max(layout.parsed_fields, default=0)
    keys = {field: use for use, field in layout.match.columns if use.role in KEY_ROLES and field < last_parsed_field}
    if not keys:
        return
    rows = [row for _, row in split_rows(decode_lines(first_block.data[:SAMPLE_BYTES]), layout) if len(row) > max(keys)]
    columns = {field: [row[field].strip() for row in rows if any(row)] for field in keys}
    fields = [field for field, cells in columns.items() if any(cells[:1]) and 3 * cells.count("") >= len(cells)]
    if fields and (field := _find_label_field(fields, frames)) is not None:
        name = keys[field].column
        raise DataError(
            f'{first_block.file.display_path}: column "{name}" has each label, such as "{columns[field][0]}", '
            "only in the first row of its block, as in a pivot table. Repeat the labels in every row. If the empty "
            f"cells are a group of their own, write coalesce({name}, '') instead of {name}."
        )


def _find_label_field(fields: list[int], frames: Iterable[pl.DataFrame]) -> int | None:
    """Return the first of `fields` that is mostly empty and has several labels, none twice under one outer label."""
    names = [str(field) for field in range(max(fields) + 1)]
    labelled, row_count = pl.DataFrame(schema=dict.fromkeys(names, pl.String)), 0
    for frame in frames:
        cells = frame.select(pl.col(names).str.strip_chars().replace("", None))
        labelled = pl.concat([labelled, cells.filter(pl.any_horizontal(pl.col(*map(str, fields)).is_not_null()))])
        row_count += len(frame)
        fields = [field for field in fields if _has_unique_labels(labelled, field)]
        if not fields:
            return None
    label_counts = {field: labelled[str(field)].count() for field in fields}
    return next(
        (
            field
            for field, count in label_counts.items()
            if count > 1 and row_count - count >= max(count, MIN_EMPTY_CELLS)
        ),
        None,
    )


def _has_unique_labels(labelled: pl.DataFrame, field: int) -> bool:
    """Return whether no label of `field` repeats within a block of the outer labels, which are to its left."""
    rows = labelled.drop_nulls(str(field))
    outer = [name for name in map(str, range(field)) if rows[name].has_nulls() and rows[name].head(1).count()]
    return not rows.select(pl.col(*outer, str(field)).forward_fill()).is_duplicated().any()
