"""Detection of duplicate input files. Only files of equal size are opened, and samples are compared first."""

import hashlib
import posixpath
from collections.abc import Callable, Hashable, Iterable
from functools import partial

from groupfit.errors import DataError
from groupfit.runtime.engine import Engine
from groupfit.runtime.streams import map_in_threads
from groupfit.sources.discovery.paths import strip_compression_suffix
from groupfit.sources.files import SourceFile
from groupfit.sources.readers.registry import DATA_EXTENSIONS
from groupfit.sources.requirements import ColumnRequirements
from groupfit.sources.schema.format_selection import open_file_groups

SAMPLE_BYTES = 4096


def validate_no_duplicates(
    files: list[SourceFile], new_files: list[SourceFile], requirements: ColumnRequirements, engine: Engine
) -> None:
    """Raise DataError if one of `new_files` has the same bytes as another of `files`, or two files share a stem.

    An earlier run has already compared the contents of the other files.
    """
    if requirements.by_file or requirements.read_options.keep_duplicates or len(files) < 2 or not new_files:
        return
    new_file_set = set(new_files)

    def group_candidates(candidates: list[SourceFile], keys: Iterable[Hashable]) -> list[list[SourceFile]]:
        """Group `candidates` by `keys`, and return the groups that may contain a new duplicate."""
        by_key: dict[Hashable, list[SourceFile]] = {}
        for file, key in zip(candidates, keys, strict=True):
            by_key.setdefault(key, []).append(file)
        return [
            group
            for group in by_key.values()
            if len(set(map(_get_origin, group))) > 1 and not new_file_set.isdisjoint(group)
        ]

    for candidates in group_candidates(files, ((file.size, frozenset(file.partitions.items())) for file in files)):
        groups, thread_count = [candidates], 8 if any(file.is_remote for file in candidates) else 1
        for hash_file in _choose_hash_functions(candidates):
            groups = [*group_candidates(group, map_in_threads(hash_file, group, thread_count)) for group in groups]
        for first, *others in groups:
            second = next(file for file in others if _get_origin(file) != _get_origin(first))
            if _has_rows(first, requirements, engine):
                raise DataError(
                    f"{first.display_path} and {second.display_path} have the same bytes, so their rows would count "
                    "twice. Remove one, or give --keep-duplicates."
                )
    _validate_distinct_stems(files, requirements, engine)


def _validate_distinct_stems(files: list[SourceFile], requirements: ColumnRequirements, engine: Engine) -> None:
    """Raise DataError if two discovered files differ only in extension, as a workbook and its CSV export do."""
    files_by_stem: dict[str, SourceFile] = {}
    for file in files:
        stem, extension = posixpath.splitext(strip_compression_suffix(file.path))
        if file.is_explicit or file.delta_entry or extension.lower() not in DATA_EXTENSIONS:
            continue
        first = files_by_stem.setdefault(stem, file)
        if first is not file and all(_has_rows(candidate, requirements, engine) for candidate in (first, file)):
            raise DataError(
                f"{first.display_path} and {file.display_path} differ only in extension, so they may hold the same "
                "rows. Remove one, select one format with a glob, or give --keep-duplicates to read both."
            )


def _has_rows(file: SourceFile, requirements: ColumnRequirements, engine: Engine) -> bool:
    return any(len(group.reader.read_head()) for group in open_file_groups([file], requirements, engine))


def _get_origin(file: SourceFile) -> str:
    """Return the directory of the file's Delta table, else its path. Files of one origin are never duplicates."""
    return file.delta_entry.table_directory if file.delta_entry else file.path


def _choose_hash_functions(files: list[SourceFile]) -> list[Callable[[SourceFile], Hashable]]:
    """Return content hash functions for `files`, from the cheapest to the conclusive one."""
    # The ETag of a multipart upload, which contains "-", also depends on the part size.
    if all(file.is_remote and "-" not in file.signature for file in files):
        return [lambda file: file.signature]
    return [partial(_hash_samples, 1), partial(_hash_samples, 8), _hash_content]


def _hash_samples(sample_count: int, file: SourceFile) -> int:
    """Return a hash of `sample_count` evenly spaced byte ranges of `file`."""
    max_offset = max(0, file.size - SAMPLE_BYTES)
    offsets = [max_offset * (2 * index + 1) // (2 * sample_count) for index in range(sample_count)]
    with file.open_unbuffered() as stream:
        return hash(tuple((stream.seek(offset), stream.read(SAMPLE_BYTES)) for offset in offsets))


def _hash_content(file: SourceFile) -> bytes:
    """Return the SHA-256 digest of `file`."""
    digest = hashlib.sha256()
    with file.open() as stream:
        while chunk := stream.read(4 << 20):
            digest.update(chunk)
    return digest.digest()
