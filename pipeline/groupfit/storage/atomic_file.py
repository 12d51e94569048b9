"""Atomic writes of a single output file: a report, predictions or a query result."""

import os
import secrets
from collections.abc import Generator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from groupfit.config.addresses import is_s3_url
from groupfit.config.options import Address
from groupfit.errors import DataError
from groupfit.runtime.disk import wrap_output_write_errors
from groupfit.runtime.file_names import INTERNAL_DIRECTORY, POINTER_FILE, STABLE_FILE_NAMES
from groupfit.storage.local import replace_file
from groupfit.storage.s3 import S3Storage


def write_atomically(address: Address, scratch_directory: Path) -> AbstractContextManager[Path]:
    """Yield a local path to write to. If the block succeeds, that file appears at `address` atomically."""
    address = os.fspath(address)
    is_remote = is_s3_url(address)
    if address.endswith("/"):
        raise DataError(f"--out {address} is a directory. Specify a file in it.")
    return _write_s3_object(address, scratch_directory) if is_remote else _write_local_file(address)


@contextmanager
def _write_local_file(address: str) -> Generator[Path]:
    """Yield a temporary path next to `address`, then rename it."""
    target = Path(address).expanduser().absolute()
    if target.is_dir() or INTERNAL_DIRECTORY in target.resolve().parts:
        raise DataError(f"--out {address} is a directory or part of a published result. Specify a separate file.")
    temporary_path = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    with wrap_output_write_errors(address):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            replace_file(temporary_path, target)
        finally:
            temporary_path.unlink(missing_ok=True)


@contextmanager
def _write_s3_object(address: str, scratch_directory: Path) -> Generator[Path]:
    """Yield a path in `scratch_directory`, then upload it."""
    prefix, _, name = address.rpartition("/")
    storage = S3Storage(prefix)
    if (
        prefix == "s3:/"
        or INTERNAL_DIRECTORY in prefix.split("/")
        or (name in STABLE_FILE_NAMES and storage.read_bytes(POINTER_FILE))
    ):
        raise DataError(f"--out {address} is a bucket or part of a published result. Specify a separate file.")
    yield scratch_directory / "output"
    storage.persist_file(name, scratch_directory / "output")
