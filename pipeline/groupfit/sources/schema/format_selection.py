"""Opening of files as FileGroups with guessed formats, and recovery of those groups after a read error."""

from dataclasses import replace
from operator import is_

import polars as pl

from groupfit.errors import UsageError
from groupfit.runtime.engine import Engine
from groupfit.runtime.streams import split_into_runs
from groupfit.sources.columns import (
    CODED_DATE_ROLES,
    FILE_LABEL_USE,
    FREE_TEXT_ROLES,
    KEY_ROLES,
    ColumnUse,
    get_canonical_dtype,
    has_unique_text_form,
)
from groupfit.sources.files import SourceFile
from groupfit.sources.read_errors import FastReadError, RetryableReadError, ValueFormatError
from groupfit.sources.reader import Reader
from groupfit.sources.readers.registry import open_readers
from groupfit.sources.requirements import ColumnRequirements
from groupfit.sources.schema.column_traits import ColumnTraits, ExampleValue, has_guessed_format, merge_traits
from groupfit.sources.schema.file_groups import FileGroup
from groupfit.sources.schema.inference import (
    FormatNames,
    guess_format,
    has_consistent_decimal_mark,
    infer_formats,
    matches_format,
)
from groupfit.sources.schema.na_values import apply_read_options, has_only_coded_dates
from groupfit.sources.schema.partitions import ValuesPerFile, parse_partition_values


def open_file_groups(files: list[SourceFile], requirements: ColumnRequirements, engine: Engine) -> list[FileGroup]:
    """Open `files`, and choose the format of each text column: from its first rows if they are conclusive."""
    groups, read_options = [], requirements.read_options
    for stored_reader, match in open_readers(files, requirements, engine):
        if requirements.by_file and not stored_reader.files[0].is_tracked:
            raise UsageError(f"--by-file requires files; got {stored_reader.files[0].display_path}.")
        reader = apply_read_options(stored_reader, read_options, requirements.get_compared_uses())
        constants, partition_text = parse_partition_values(reader.files, match, read_options)
        if requirements.by_file:
            constants[FILE_LABEL_USE] = pl.Series([file.label for file in reader.files])
        traits = _get_type_traits(reader, constants, partition_text) | _get_storage_traits(stored_reader)
        groups += _select_formats(
            FileGroup(reader, constants, partition_text, read_options, traits), engine.thread_count
        )
    return groups


def reinfer_file_groups(groups: list[FileGroup], thread_count: int) -> list[FileGroup]:
    """Return `groups` with totals rows excluded, and with each file's formats inferred from all its values."""
    # Free text is guessed again, since a label such as "Total" may have determined its format.
    guessed_groups = (_guess_formats(_exclude_totals(group))[0] for group in groups)
    return [*_split_by_inferred_formats(group, thread_count) for group in guessed_groups]


def recover_file_groups(groups: list[FileGroup], error: RetryableReadError, thread_count: int) -> list[FileGroup]:
    """Return the groups with which to retry a read of `groups` that raised `error`. Raise it if no recovery is left.

    Retries terminate because each recovery is irreversible: a fallback reader, a later format, or full inference.
    """
    match error:
        case FastReadError():
            readers = [group.reader.with_fallback() for group in groups]
            recovered = [
                group if reader is group.reader else replace(group, reader=reader)
                for group, reader in zip(groups, readers, strict=True)
            ]
        case ValueFormatError():
            values = pl.Series(error.values, dtype=pl.String)
            recovered = [*_widen_format(group, error.use, values, thread_count) for group in groups]
        case _:
            has_guesses = any(has_guessed_format(group.format_traits) for group in groups)
            recovered = reinfer_file_groups(groups, thread_count) if has_guesses else groups
    if all(map(is_, recovered, groups, strict=False)):
        raise error
    return recovered


def _widen_format(group: FileGroup, use: ColumnUse, values: pl.Series, thread_count: int) -> list[FileGroup]:
    """Replace a guessed format of `use` that rejects `values`: by the next plain format, else by full inference."""
    if not group.is_format_guessed(use) or matches_format(values, group.get_format(use)):
        return [group]
    text = pl.concat([group.reader.read_head()[use.name].cast(pl.String), values])
    if name := guess_format(text, use, group.reader, group.read_options, after=group.format_names[use]):
        format_names = group.format_names | {use: name}
        if use.role in FREE_TEXT_ROLES or has_consistent_decimal_mark(format_names):
            traits = group.format_traits | _make_guess_traits(group.reader, {use: name})
            return [replace(group, format_names=format_names, format_traits=traits)]
    return reinfer_file_groups([group], thread_count)


def _select_formats(group: FileGroup, thread_count: int) -> list[FileGroup]:
    """Return `group` with guessed formats if they are conclusive, else split by fully inferred formats."""
    group, is_conclusive = _guess_formats(group)
    if is_conclusive:
        return [group]
    if (without_totals := _exclude_totals(group)) is not group:  # a totals row may have misled the guess
        return _select_formats(without_totals, thread_count)
    return _split_by_inferred_formats(group, thread_count)


def _exclude_totals(group: FileGroup) -> FileGroup:
    """Return `group` without its totals rows, or `group` itself if there is nothing left to detect."""
    table = group.reader.text_table
    if table is None or (without_totals := table.detect_totals()) is table:
        return group
    return replace(group, reader=apply_read_options(without_totals, group.read_options, compared_uses=set()))


def _guess_formats(group: FileGroup) -> tuple[FileGroup, bool]:
    """Return `group` with the formats that its first rows suggest, and whether those make full inference needless."""
    reader = group.reader
    if not (uses := reader.list_untyped_columns()):
        return group, True
    head = reader.read_head()
    texts = {use: head[use.name].cast(pl.String) for use in uses}
    names = {use: name for use in uses if (name := guess_format(texts[use], use, reader, group.read_options))}
    # Only all of a column's values can show that it holds coded dates.
    may_be_coded = any(use.role in CODED_DATE_ROLES and has_only_coded_dates(texts[use]) for use in uses)
    is_conclusive = len(names) == len(uses) and has_consistent_decimal_mark(names) and not may_be_coded
    return replace(group, format_names=names, format_traits=_make_guess_traits(reader, names)), is_conclusive


def _split_by_inferred_formats(group: FileGroup, thread_count: int) -> list[FileGroup]:
    """Infer the formats of all but free text from all values, and split `group` into runs of files that share them."""
    if not (uses := [use for use in group.reader.list_untyped_columns() if use.role not in FREE_TEXT_ROLES]):
        return [group]
    try:
        inferred = infer_formats(group.reader, uses, group.read_options, thread_count)
    except FastReadError as error:
        [group] = recover_file_groups([group], error, thread_count)
        return _split_by_inferred_formats(group, thread_count)
    names, traits = zip(*inferred, strict=True)
    return [
        replace(
            group.select_files(indexes),
            format_names=group.format_names | names[indexes[0]],
            format_traits=merge_traits(traits[index] for index in indexes),
        )
        for indexes in split_into_runs(range(len(names)), lambda left, right: names[left] == names[right])
    ]


def _make_guess_traits(reader: Reader, format_names: FormatNames) -> ColumnTraits:
    """Return the traits that record guessed `format_names`. Free text has none."""
    example = ExampleValue(reader.files[0].display_path)
    return {
        (use, trait): example
        for use, name in format_names.items()
        if use.role not in FREE_TEXT_ROLES
        for trait in ["guessed", "uncoded", *(["comma"] if name == "comma float" else [])]
    }


def _get_storage_traits(reader: Reader) -> ColumnTraits:
    """Return the traits that the files declare, and "single precision" for columns narrower than a double."""
    example = ExampleValue(reader.files[0].display_path)
    narrow_uses = [use for use, dtype in reader.types.items() if dtype in (pl.Float32, pl.Float16)]
    return reader.declared_traits | {(use, "single precision"): example for use in narrow_uses}


def _get_type_traits(reader: Reader, constants: ValuesPerFile, partition_text: ValuesPerFile) -> ColumnTraits:
    """Return the traits that follow from the column types and partition values."""
    traits, example = {}, ExampleValue(reader.files[0].display_path)
    text_uses = {*reader.list_untyped_columns(), *partition_text}
    for use, dtype in (reader.types | {use: values.dtype for use, values in constants.items()}).items():
        if time_zone := getattr(dtype, "time_zone", None):
            traits[use, f"zone {time_zone}"] = example
        if use.role in KEY_ROLES and use in text_uses:
            traits[use, "spelt"] = example
        elif use.role in KEY_ROLES and not has_unique_text_form(get_canonical_dtype(dtype, use.role)):
            traits[use, "not text"] = example
        if dtype.is_numeric() and use.role not in FREE_TEXT_ROLES:
            text = constants[use].cast(pl.String).drop_nulls() if use in constants else None
            if text is not None and len(text) and use.role in CODED_DATE_ROLES and has_only_coded_dates(text):
                traits[use, "coded"] = example._replace(value=text[0])
            else:
                traits[use, "uncoded"] = example
            traits[use, "no %"] = example
    return traits
