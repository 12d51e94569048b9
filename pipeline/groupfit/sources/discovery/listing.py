"""Listing of a source's data files, and detection of later changes to them."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

from groupfit.config.addresses import STDIN
from groupfit.errors import DataError, GroupfitError, UsageError
from groupfit.runtime import s3
from groupfit.sources.discovery.delta import list_live_files
from groupfit.sources.discovery.local import list_local_files, make_file_signature, make_local_file
from groupfit.sources.discovery.paths import TableFormatError, strip_compression_suffix
from groupfit.sources.discovery.remote import list_remote_files
from groupfit.sources.discovery.standard_input import spool_standard_input
from groupfit.sources.files import SourceFile
from groupfit.sources.readers.memory import materialize_stream
from groupfit.sources.readers.parquet import ParquetFormat
from groupfit.sources.readers.registry import DATA_EXTENSIONS, DYNAMIC_EXTENSIONS, detect_format, is_persistent

UNSUPPORTED_DATA_EXTENSIONS = (".orc", ".avro")
UNSUPPORTED_EXTENSIONS = (".json", ".zip", ".bz2", ".xz", *UNSUPPORTED_DATA_EXTENSIONS)
DOCUMENTATION_NAME = re.compile(r"(?i)(readme|licen[cs]e|notice|changelog)(\.txt)?$")
SPARK_PART_NAME = re.compile(r"part-.*[-.]c\d{3}(\.(gz|zst|snappy|deflate|lz4|bz2))?$")


class SourceListing(NamedTuple):
    """The files of a source."""

    files: list[SourceFile]
    ignored_paths: list[str]  # the files that are not data, except hidden files and markers such as _SUCCESS


def get_source_paths(source: Any) -> list[str] | None:
    """Return `source` as a list of paths, or None if it is a table in memory."""
    items = [source] if isinstance(source, str | os.PathLike) else source
    if isinstance(items, Sequence) and items and all(item and isinstance(item, str | os.PathLike) for item in items):
        return [os.fspath(item) for item in items]
    if hasattr(source, "__arrow_c_stream__") or hasattr(source, "collect_batches"):
        return None
    raise UsageError(
        f"The source must be a path, a list of paths, or a polars, pandas or Arrow table; got {source!r:.80}."
    )


def discover_files(source: Any) -> SourceListing:
    """Return each data file of `source` once, in the order given."""
    paths = get_source_paths(source)
    if paths is None:
        name = f"the {type(source).__name__}"
        return SourceListing([materialize_stream(SourceFile("", name, name, data=source))], [])
    if STDIN in paths and len(paths) > 1:
        raise UsageError(f"Standard input (-) must be the only source; got {len(paths)} sources.")
    files_by_real_path: dict[str, SourceFile] = {}
    ignored_paths = []
    checked_directories: set[str] = set()
    for path in paths:
        named_files = [(file.path.rpartition("/")[2], file) for file in _list_files(path, checked_directories)]
        data_flags = [file.is_explicit or _is_data_file(name, file, path) for name, file in named_files]
        if not any(data_flags):
            raise DataError(f"{path}: no such file, and no data file in or matching it.")
        for (name, file), is_data in zip(named_files, data_flags, strict=True):
            if is_data:
                _validate_data_file(file)
                files_by_real_path.setdefault(file.real_path, file)
            elif not name.startswith("_") or name.lower().endswith(DATA_EXTENSIONS):
                ignored_paths.append(file.display_path)
    return SourceListing(_make_labels_unique(list(files_by_real_path.values())), ignored_paths)


def exclude_lookup_files(files: list[SourceFile], lookups: Iterable[Any]) -> list[SourceFile]:
    """Return `files` without the files at the addresses `lookups`, unless none would remain."""
    lookup_paths: set[str] = set()
    for lookup in lookups if len(files) > 1 else ():
        with suppress(GroupfitError, OSError):  # loading the lookup reports this, and `predict` may not need it
            lookup_paths.update(file.real_path for file in discover_files(lookup).files)
    return [file for file in files if file.real_path not in lookup_paths] or files


def _validate_data_file(file: SourceFile) -> None:
    """Raise DataError if `file` has an unsupported extension, a path that is not UTF-8, or no content."""
    if file.path.lower().endswith(UNSUPPORTED_EXTENSIONS):
        raise DataError(f"{file.display_path} has a format that groupfit can't read. Save it as Parquet or CSV.")
    if re.search("[\udc80-\udcff]", file.path):
        raise DataError(f"The name {file.display_path!a} is not UTF-8. Rename the file.")
    if not file.size:
        raise DataError(f"{file.display_path} is empty (0 bytes).")


def _list_files(source: str, checked_directories: set[str]) -> list[SourceFile]:
    """Return all files at one path, glob or URL, including those that are not data.

    `checked_directories` caches the directories that are known not to be Delta, Iceberg or Hudi tables.
    """
    if source == STDIN:
        return [spool_standard_input()]
    is_remote = s3.is_s3_url(source)
    try:
        return list((list_remote_files if is_remote else list_local_files)(source, checked_directories))
    except TableFormatError as error:
        table_directory = error.directory.rstrip("/")
        source_directory = source.rstrip("/") if is_remote else os.path.abspath(os.path.expanduser(source))
        if error.table_format != "Delta" or table_directory != source_directory:
            raise
    checked_directories.clear()  # another source may be inside this table
    return list(_list_delta_files(table_directory, source.rstrip("/")))


def _list_delta_files(directory: str, display_path: str) -> Iterator[SourceFile]:
    """Yield the live files of the Delta table in `directory`."""
    entries, is_remote = list_live_files(directory), s3.is_s3_url(directory)
    objects = {url: (size, etag) for url, size, etag in s3.list_objects(directory + "/")} if is_remote else {}
    for label, entry in entries.items():
        path = f"{directory}/{label}"
        if not (path in objects if is_remote else os.path.exists(path)):
            raise DataError(f"The Delta table {display_path} lacks {label}, which its log lists.")
        if is_remote:
            file = SourceFile(path, path, label, path, *objects[path])
        else:
            file = make_local_file(path, f"{display_path}/{label}", label, os.path.realpath(path), os.stat(path), True)
        yield replace(file, delta_entry=entry)


def _is_data_file(name: str, file: SourceFile, source: str) -> bool:
    """Return whether a file found in a directory or by a glob has a data format, or the glob's own extension."""
    if name.startswith(("_", "~$")) or DOCUMENTATION_NAME.match(name) or name.lower().endswith(DYNAMIC_EXTENSIONS):
        return False
    uncompressed_name = strip_compression_suffix(name).lower()
    if uncompressed_name.endswith(DATA_EXTENSIONS + UNSUPPORTED_DATA_EXTENSIONS) or SPARK_PART_NAME.match(name):
        return True
    extension = os.path.splitext(name)[1]
    # Hive and Athena write Parquet without an extension.
    return source.endswith(extension) if extension else detect_format(file) is ParquetFormat


def _make_labels_unique(files: list[SourceFile]) -> list[SourceFile]:
    """Return `files` with unique --by-file labels. On a collision, all become relative to the common ancestor."""
    if len({file.label for file in files}) == len(files):
        return files
    names_by_depth = zip(*(file.path.split("/")[:-1] for file in files), strict=False)
    common_depth = len(list(takewhile(lambda names: len(set(names)) == 1, names_by_depth)))
    return [replace(file, label=file.path.split("/", common_depth)[-1]) for file in files]


def find_changed_files(source: Any, files: list[SourceFile]) -> list[SourceFile]:
    """Return those of `files` that were modified or deleted after `source` was listed."""
    current_files = set(discover_files(source).files) if any(file.is_remote for file in files) else set()

    def is_unchanged(file: SourceFile) -> bool:
        if file.is_remote:
            return file in current_files
        try:
            return make_file_signature(os.stat(file.path)) == file.signature
        except OSError:
            return False

    return [file for file in files if is_persistent(file) and not is_unchanged(file)]
