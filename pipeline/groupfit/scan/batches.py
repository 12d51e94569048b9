"""Reading of a source in batches of files, all with one UnifiedSchema.

Types are first guessed from the start of each file. A later value can invalidate a guess and so change the unified
schema. The batches that were read with the old schema are then stale, and are read again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from groupfit.errors import DataError
from groupfit.expressions.parsed_model import ParsedModel
from groupfit.runtime.engine import Engine
from groupfit.scan.categories import validate_category_uses
from groupfit.scan.relation import Scan
from groupfit.scan.subtotals import validate_subtotals_excluded
from groupfit.scan.unmatched import UnmatchedRows
from groupfit.sources.files import SourceFile
from groupfit.sources.read_errors import RetryableReadError
from groupfit.sources.schema.column_traits import ColumnTraits, has_guessed_format, merge_traits, needs_full_inference
from groupfit.sources.schema.file_groups import FileGroup
from groupfit.sources.schema.format_selection import open_file_groups, recover_file_groups, reinfer_file_groups
from groupfit.sources.schema.unified_schema import SourceProfile, UnifiedSchema


class StoredFile(NamedTuple):
    """A file in the output's storage, with its checksum at the time of writing."""

    name: str
    checksum: str | None


class StoredKeys(NamedTuple):
    """The stored key index of a batch, and the rows that its statistics exclude as replaced."""

    file: StoredFile | None  # None if no later run can reuse it
    row_counts: Sequence[int]  # by source file
    traits: ColumnTraits
    replaced_digests: Sequence[str]  # by source file
    replaced_count: int


@dataclass(frozen=True)
class FileBatch[T]:
    """Files that are read together, and the result of reading them."""

    files: list[SourceFile]
    profile: SourceProfile
    scan: Scan | None = None  # None until the files are opened in this run
    read_schema: UnifiedSchema | None = None  # the schema that they were read with, in this run or an earlier one
    result: T | None = None
    unmatched: Sequence[UnmatchedRows] = ()  # by lookup table
    keys: StoredKeys | None = None  # with --unique

    def is_stale(self, unified_schema: UnifiedSchema) -> bool:
        """Return whether the batch is unread, or was read with a schema that differs from `unified_schema`."""
        return self.read_schema != unified_schema.restrict_to(self.profile)


def open_batch[T](files: list[SourceFile], parsed_model: ParsedModel, engine: Engine) -> list[FileBatch[T]]:
    """Open `files` as one batch. The list is empty if they are all groupfit's own outputs."""
    groups = open_file_groups(files, parsed_model, engine)
    return [_make_batch(groups, parsed_model, engine)] if groups else []


def _make_batch[T](groups: list[FileGroup], parsed_model: ParsedModel, engine: Engine) -> FileBatch[T]:
    """Return an unread batch of the files of `groups`."""
    profile = SourceProfile.from_file_groups(groups, allow_missing_columns=parsed_model.is_prediction)
    files = [file for group in groups for file in group.reader.files]
    return FileBatch(files, profile, Scan(engine, parsed_model, groups, UnifiedSchema(profile.types, "UTC")))


def _reinfer_batch[T](batch: FileBatch[T], parsed_model: ParsedModel, engine: Engine) -> FileBatch[T]:
    """Return an unread copy of `batch` whose formats are inferred from all its values."""
    groups = batch.scan.file_groups if batch.scan else open_file_groups(batch.files, parsed_model, engine)
    return _make_batch(reinfer_file_groups(groups, engine.thread_count), parsed_model, engine)


def unify_batches[T](
    batches: list[FileBatch[T]], parsed_model: ParsedModel, engine: Engine
) -> tuple[UnifiedSchema, list[FileBatch[T]]]:
    """Return the unified schema of `batches`, and the batches, re-inferred where another invalidates their guesses."""
    if not batches:
        raise DataError("The source holds only files that groupfit wrote. To read one of them, name it.")
    if any(needs_full_inference(batch.profile.traits) for batch in batches):
        batches = [
            _reinfer_batch(batch, parsed_model, engine) if has_guessed_format(batch.profile.traits) else batch
            for batch in batches
        ]
    profile = SourceProfile.from_profiles([batch.profile for batch in batches])
    traits = merge_traits([profile.traits, *(join.traits for join in parsed_model.joins)])
    validate_category_uses(parsed_model, profile.types, traits, engine)
    return UnifiedSchema.from_profile(profile._replace(traits=traits), parsed_model), batches


def read_stale_batches[T](
    batches: list[FileBatch[T]],
    parsed_model: ParsedModel,
    engine: Engine,
    consume_scan: Callable[[Scan], T | None],
    prepare_scan: Callable[[Scan], Scan] = lambda scan: scan,
) -> tuple[UnifiedSchema, list[FileBatch[T]]]:
    """Set each stale batch's `result` to `consume_scan` of its prepared scan, until none is stale.

    A batch that raises RetryableReadError is recovered and read again. Return the final schema and batches.
    """
    batches = list(batches)
    while True:
        schema, batches = unify_batches(batches, parsed_model, engine)
        index = next((index for index, batch in enumerate(batches) if batch.is_stale(schema)), None)
        if index is None:
            return schema, batches
        batch = batches[index]
        if batch.scan is None:
            [batches[index]] = open_batch(batch.files, parsed_model, engine)
            continue
        scan = batch.scan if batch.scan.unified_schema == schema else replace(batch.scan, unified_schema=schema)
        scan = prepare_scan(scan)
        try:
            validate_subtotals_excluded(scan)
            result = consume_scan(scan)
        except RetryableReadError as error:
            groups = recover_file_groups(scan.file_groups, error, engine.thread_count)
            batches[index] = _make_batch(groups, parsed_model, engine)
        else:
            batches[index] = replace(batch, scan=scan, read_schema=schema.restrict_to(batch.profile), result=result)


def scan_files[T](
    files: list[SourceFile], parsed_model: ParsedModel, engine: Engine, consume_scan: Callable[[Scan], T | None]
) -> T | None:
    """Return `consume_scan` of one scan of all `files`. It is called again after each recoverable read error."""
    _, [batch] = read_stale_batches(open_batch(files, parsed_model, engine), parsed_model, engine, consume_scan)
    return batch.result
