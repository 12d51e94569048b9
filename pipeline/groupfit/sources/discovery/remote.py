"""Listing of the objects at an S3 URL, prefix or glob."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from groupfit.errors import DataError
from groupfit.runtime import s3
from groupfit.runtime.file_names import INTERNAL_DIRECTORY, JOB_FILE, JOB_LOCK_FILE, OUTPUT_METADATA, STABLE_FILE_NAMES
from groupfit.runtime.streams import map_in_threads
from groupfit.sources.discovery.paths import TABLE_FORMATS, TableFormatError, get_glob_root, is_hidden
from groupfit.sources.files import SourceFile


def list_remote_files(source: str, checked_directories: set[str]) -> Iterator[SourceFile]:
    """Yield the objects at `source`, prefetching the first bytes of those without an extension."""
    files = list(_list_matching_files(source, checked_directories))
    # The caller detects their formats from those bytes, one file at a time.
    probed_files = dict.fromkeys(filter(_needs_probe, files))
    prefetches = map_in_threads(
        lambda file: s3.read_head(file.path, file.signature), probed_files, s3.MAX_CONCURRENT_REQUESTS
    )
    for file in files:
        if file in probed_files:
            next(prefetches)
        yield file


def _needs_probe(file: SourceFile) -> bool:
    """Return whether only the first bytes of `file` can show that it is data."""
    name = file.path.rpartition("/")[2]
    return bool(file.size) and not (file.is_explicit or "." in name or name.startswith("_") or name.endswith("-c000"))


def _resolve_source(source: str) -> tuple[str, list[tuple[str, int, str]], list[str]]:
    """Return the root prefix of `source`, the (URL, size, ETag) of each object below it, and the glob's segments.

    A policy may allow reading only one key or listing only one prefix, so no other requests are made.
    """
    root, is_glob, access_error = source.rstrip("/") + "/", bool(re.search(r"[*?[]", source)), None
    if s3.split_address(source)["Key"] and source != root:
        try:
            with s3.open_client(source) as client:
                head = client.head_object(**s3.split_address(source))
            if not _is_prefix_intended(source, head):
                return source.rpartition("/")[0] + "/", [(source, head["ContentLength"], head["ETag"])], []
        except s3.S3Error as error:
            if not 400 <= error.status < 500:
                raise
            access_error = error if error.status == 403 else None  # without ListBucket, a missing key also gives 403
    objects = list(s3.list_objects(root))
    if is_glob and not objects:
        root = get_glob_root(source)
        return root, list(s3.list_objects(root)), source[len(root) :].rstrip("/").split("/")
    if access_error and not objects:
        raise s3.S3Error(f"{access_error} Either it doesn't exist, or s3:GetObject is not allowed.", 403)
    return root, objects, []


def _is_prefix_intended(source: str, head: dict[str, Any]) -> bool:
    """Return whether the URL of an object, whose HeadObject response is `head`, means the prefix `source`/.

    S3 allows both to exist. The prefix takes precedence over an export and over an empty directory marker. With any
    other object, the URL is ambiguous and DataError is raised.
    """
    try:
        if next(s3.list_objects(f"{source}/"), None) is None:
            return False
    except s3.S3Error as error:
        if error.status != 403:  # a policy may allow reading only the object
            raise
        return False
    metadata = {key.lower(): value for key, value in head["Metadata"].items()}
    if head["ContentLength"] and not OUTPUT_METADATA.items() <= metadata.items():
        raise DataError(
            f"{source} is both an object and a prefix. To read the prefix, give {source}/. "
            "To read the object, rename it."
        )
    return True


def _list_matching_files(source: str, checked_directories: set[str]) -> Iterator[SourceFile]:
    """Yield the objects that match `source`, except hidden objects and groupfit's own outputs."""
    root, objects, pattern = _resolve_source(source)
    is_explicit = [url for url, _, _ in objects] == [source]
    _validate_not_in_table(root, checked_directories)
    run_directory = re.compile(f"/{INTERNAL_DIRECTORY}/runs/[^/]+/")
    output_copies = {(run_directory.sub("/", url), size) for url, size, _ in objects if run_directory.search(url)}
    job_tables = {url.removesuffix(JOB_LOCK_FILE) + JOB_FILE for url, _, _ in objects if url.endswith(JOB_LOCK_FILE)}
    for url, size, etag in objects:
        label = url.removeprefix(root)
        segments = label.split("/")
        directory, _, name = url.rpartition("/")
        if label == url or not _matches_glob(segments[:-1], pattern, allow_ancestor=True):
            continue
        for table_format, marker in TABLE_FORMATS.items():
            if fnmatchcase(url, "*/" + marker):
                raise TableFormatError(directory.rpartition("/")[0], table_format)
        is_output = url in job_tables or (name in STABLE_FILE_NAMES and (url, size) in output_copies)
        is_excluded = is_output or is_hidden(segments)
        if is_explicit or (not is_excluded and _matches_glob(segments, pattern)):
            yield SourceFile(url, url, label, url, size, etag, is_explicit=is_explicit)


def _validate_not_in_table(directory: str, checked_directories: set[str]) -> None:
    """Raise TableFormatError if `directory` or an ancestor is a Delta, Iceberg or Hudi table."""

    def check_marker(task: tuple[str, str]) -> None:
        prefix, table_format = task
        marker = TABLE_FORMATS[table_format]
        try:
            if any(fnmatchcase(url, "*/" + marker) for url, _, _ in s3.list_objects(prefix + get_glob_root(marker))):
                raise TableFormatError(prefix, table_format)
        except s3.S3Error as error:
            if error.status != 403:  # a policy may allow listing only the source
                raise

    tasks = []
    while directory != s3.SCHEME and directory not in checked_directories:
        checked_directories.add(directory)
        tasks += [(directory, table_format) for table_format in TABLE_FORMATS]
        directory = directory[: directory.rfind("/", 0, -1) + 1]
    list(map_in_threads(check_marker, tasks, s3.MAX_CONCURRENT_REQUESTS))


def _matches_glob(segments: list[str], pattern: list[str], allow_ancestor: bool = False) -> bool:
    """Return whether a path matches `pattern` or is below a match. `allow_ancestor` also accepts a path above one."""
    if not pattern or not segments:
        return not pattern or allow_ancestor
    if pattern[0] == "**":
        matches_here = _matches_glob(segments, pattern[1:], allow_ancestor)
        return matches_here or _matches_glob(segments[1:], pattern, allow_ancestor)
    return fnmatchcase(segments[0], pattern[0]) and _matches_glob(segments[1:], pattern[1:], allow_ancestor)
