"""Listing of the datasets that a glob in a job's `for_each` matches."""

import glob
import os
from pathlib import PurePath, PurePosixPath

from groupfit.runtime import s3
from groupfit.sources.discovery.listing import DOCUMENTATION_NAME
from groupfit.sources.discovery.paths import get_glob_root, is_hidden
from groupfit.sources.readers.registry import DYNAMIC_EXTENSIONS


def list_matching_names(pattern: str, excluded_address: str) -> list[str]:
    """Return the sorted, distinct names of the files and directories that match `pattern`, but `excluded_address`."""
    pattern = pattern.replace(os.sep, "/").rstrip("/") + ("/" if pattern.endswith("/") else "")
    root = get_glob_root(pattern.rstrip("/"))
    if s3.is_s3_url(pattern):
        paths = {path for path in _list_remote_matches(root, pattern) if path != excluded_address}
    else:
        excluded_path = os.path.abspath(excluded_address)
        paths = {path for path in glob.glob(pattern, recursive=True) if os.path.abspath(path) != excluded_path}
    segment_lists = (PurePath(path.removeprefix(root)).parts for path in paths)
    return sorted({segments[-1] for segments in segment_lists if segments and _is_dataset(segments, pattern)})


def _list_remote_matches(root: str, pattern: str) -> set[str]:
    """Return the URLs of the objects and prefixes below `root` that match `pattern`."""
    candidates: set[PurePosixPath] = set()
    for url, _, _ in s3.list_objects(root):
        path = PurePosixPath(url.removeprefix(root))
        candidates.update(path.parents[:-1], [] if pattern.endswith("/") else [path])
    return {f"{root}{path}" for path in candidates if path.full_match(pattern.removeprefix(root))}


def _is_dataset(segments: tuple[str, ...], pattern: str) -> bool:
    """Return whether a match can be data. A delivered .sql file would be executed, so `pattern` must ask for that."""
    name = segments[-1]
    is_script = name.lower().endswith(DYNAMIC_EXTENSIONS) and not pattern.lower().endswith(DYNAMIC_EXTENSIONS)
    return not (is_script or is_hidden([*segments, ""]) or name.startswith("~$") or DOCUMENTATION_NAME.match(name))
