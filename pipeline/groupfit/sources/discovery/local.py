"""Listing of the files at a local path, directory or glob."""

import glob
import os
import stat
from collections.abc import Iterator

from groupfit.errors import DataError
from groupfit.runtime.file_names import INTERNAL_DIRECTORY, JOB_FILE, JOB_LOCK_FILE, STABLE_FILE_NAMES
from groupfit.sources.discovery.paths import TABLE_FORMATS, TableFormatError, get_glob_root, is_hidden
from groupfit.sources.files import SourceFile
from groupfit.sources.readers.registry import DATA_EXTENSIONS

OUTPUT_NAMES = frozenset([*STABLE_FILE_NAMES, JOB_FILE])


def list_local_files(source: str, checked_directories: set[str]) -> Iterator[SourceFile]:
    """Yield the files at `source` in sorted order, except hidden files and groupfit's own outputs."""
    source = source if os.path.lexists(source) else os.path.expanduser(source)
    if os.path.isdir(source):
        yield from _walk_directory(source, "", checked_directories, set())
    elif os.path.lexists(source):
        yield _stat_file(source, os.path.basename(source), checked_directories, is_explicit=True)
    else:
        root = get_glob_root(source.replace(os.sep, "/"))
        for path in sorted(glob.glob(source, recursive=True)):
            label = path[len(root) :].replace(os.sep, "/").rstrip("/")
            if os.path.isdir(path):
                if not is_hidden([*label.split("/"), ""]):
                    yield from _walk_directory(path, label + "/" if label else "", checked_directories, set())
            elif not is_hidden(label.split("/")) and not _is_own_output(path):
                yield _stat_file(path, label, checked_directories, is_explicit=False)


def _is_own_output(path: str) -> bool:
    """Return whether a file such as fits.parquet is a link to or a copy of a stored run's file, or is a job's table."""
    directory, name = os.path.split(path)
    if name == JOB_FILE:
        return os.path.exists(os.path.join(directory, JOB_LOCK_FILE))
    if name not in STABLE_FILE_NAMES:
        return False
    if os.path.islink(path):
        return os.readlink(path).startswith(f"{INTERNAL_DIRECTORY}/")
    run_files = glob.glob(os.path.join(glob.escape(directory), INTERNAL_DIRECTORY, "runs", "*", name))
    return os.path.getsize(path) in map(os.path.getsize, run_files)


def _walk_directory(
    directory: str, label_prefix: str, checked_directories: set[str], visited: set[str]
) -> Iterator[SourceFile]:
    """Yield the files below `directory`, recursively. `visited` holds real paths, to break cycles of links."""
    absolute_path, real_path = os.path.abspath(directory), os.path.realpath(directory)
    if real_path in visited:
        return
    visited.add(real_path)
    _validate_not_in_table(absolute_path, checked_directories)
    with os.scandir(directory) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        name, label = entry.name, label_prefix + entry.name
        if name.startswith(".") or (name in OUTPUT_NAMES and _is_own_output(entry.path)):
            continue
        if entry.is_dir():
            if not is_hidden([name, ""]):
                yield from _walk_directory(entry.path, f"{label}/", checked_directories, visited)
        elif entry.is_file(follow_symlinks=False):
            path = f"{absolute_path}/{name}"
            yield make_local_file(path, entry.path, label, f"{real_path}/{name}", entry.stat(), is_explicit=False)
        elif entry.is_file() or name.lower().endswith(DATA_EXTENSIONS):
            yield _stat_file(entry.path, label, checked_directories, is_explicit=False)


def _stat_file(path: str, label: str, checked_directories: set[str], is_explicit: bool) -> SourceFile:
    """Validate and return a file that was named, matched by a glob, or reached through a link."""
    absolute_path, status = os.path.abspath(path), os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise DataError(f"{path} is not a regular file. Some fits read their rows twice, so save it to a file first.")
    _validate_not_in_table(os.path.dirname(absolute_path), checked_directories)
    return make_local_file(absolute_path, path, label, os.path.realpath(path), status, is_explicit)


def make_file_signature(status: os.stat_result) -> str:
    """Return a string that changes whenever a file's content may have changed."""
    # A copy can preserve the size and mtime, but not the ctime.
    return f"{status.st_size}:{status.st_ino}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def make_local_file(
    path: str, display_path: str, label: str, real_path: str, status: os.stat_result, is_explicit: bool
) -> SourceFile:
    """Return the SourceFile for a local path."""
    # Partition parsing splits `path` at "/", while `real_path` must equal the result of os.path.realpath.
    path, real_path = path.replace(os.sep, "/"), real_path.replace("/", os.sep)
    return SourceFile(path, display_path, label, real_path, status.st_size, make_file_signature(status), is_explicit)


def _validate_not_in_table(directory: str, checked_directories: set[str]) -> None:
    """Raise TableFormatError if `directory` or an ancestor is a Delta, Iceberg or Hudi table."""
    while directory not in checked_directories:
        checked_directories.add(directory)
        for table_format, marker in TABLE_FORMATS.items():
            subdirectory, _, pattern = marker.partition("/")
            marker_directory = os.path.join(directory, subdirectory)
            if os.path.isdir(marker_directory) and (pattern == "*" or glob.glob(pattern, root_dir=marker_directory)):
                raise TableFormatError(directory, table_format)
        directory = os.path.dirname(directory)
