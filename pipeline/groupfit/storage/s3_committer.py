"""The commit protocol of S3. There is no lock: a commit is a put of the pointer, conditional on its ETag."""

import time
from collections.abc import Collection, Generator
from contextlib import contextmanager
from functools import partial
from typing import Any

from groupfit.errors import BusyError, DataError
from groupfit.runtime.file_names import OUTPUT_METADATA, POINTER_FILE, STABLE_FILE_NAMES, SUMMARY_FILE
from groupfit.runtime.s3 import S3Error
from groupfit.storage.interface import RETRY_DELAYS_SECONDS, run_concurrently
from groupfit.storage.s3 import S3Storage


class S3Committer:
    """Implements Committer for an S3 prefix."""

    is_exclusive = False

    def __init__(self, storage: S3Storage) -> None:
        self.storage = storage
        self.is_commit_uncertain = False
        self._pointer_etag: str | None = None
        self._responses: dict[str, Any] = {}  # the latest for each stable path; None if it does not exist

    @contextmanager
    def acquire_lock(self) -> Generator[tuple[bytes | None, bytes | None]]:
        """Take no lock, but record the ETag that `commit_pointer` requires. Yield CURRENT and run.json."""
        operations = dict.fromkeys(STABLE_FILE_NAMES, "head_object")
        operations |= dict.fromkeys([POINTER_FILE, SUMMARY_FILE], "get_object")
        calls = [partial(self.storage.send_request, operation, name) for name, operation in operations.items()]
        self._responses = dict(zip(operations, run_concurrently(self.storage, calls), strict=True))
        pointer, summary = self._responses[POINTER_FILE], self._responses[SUMMARY_FILE]
        self._pointer_etag = pointer and pointer["ETag"]
        yield pointer and pointer["Body"], summary and summary["Body"]

    def is_foreign(self, name: str, current_directory: str | None, refresh: bool = False) -> bool:
        if refresh:
            self._responses[name] = self.storage.send_request("head_object", name)
        if (response := self._responses[name]) is None:
            return False
        if OUTPUT_METADATA.items() <= {key.lower(): value for key, value in response["Metadata"].items()}.items():
            return False
        return not current_directory or response["ETag"] != self.storage.get_checksum(f"{current_directory}/{name}")

    def commit_pointer(self, directory: str, stable_names: Collection[str], current_directory: str | None) -> bool:
        """Put the pointer unless another run changed it. Return False, since the stable paths are not updated."""
        condition = {"IfMatch": self._pointer_etag} if self._pointer_etag else {"IfNoneMatch": "*"}
        for delay in RETRY_DELAYS_SECONDS:
            time.sleep(delay)
            was_uncertain, self.is_commit_uncertain = self.is_commit_uncertain, True
            try:
                with self.storage.open_client(POINTER_FILE) as (client, location):
                    client.put_object(**location, Body=directory.encode(), Metadata=OUTPUT_METADATA, **condition)
                return False
            except S3Error as error:
                failure = error
            # A retry fails its precondition if the first attempt succeeded.
            if self.storage.read_bytes(POINTER_FILE) == directory.encode():
                return False
            self.is_commit_uncertain = was_uncertain or failure.retried or not 400 <= failure.status < 500
            if failure.status != 409:  # 409 means that another put, possibly our own, is in flight
                break
        if self.is_commit_uncertain and failure.status != 412:
            raise DataError(f"{failure} The commit may still take effect, so the run's files were not deleted.")
        if failure.status in (409, 412):
            raise BusyError(f"Another run published to {self.storage.address} first, so this run is not current.")
        raise failure

    def update_stable_path(self, directory: str, name: str) -> bool:
        try:
            self.storage.copy_object(f"{directory}/{name}", name)
        except S3Error as error:
            if error.status != 404:
                raise
            return False
        return True
