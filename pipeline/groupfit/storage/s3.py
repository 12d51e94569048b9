"""File I/O below an S3 prefix."""

import tempfile
from collections.abc import Generator, Iterable
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import batched
from pathlib import Path
from typing import IO, Any, NamedTuple

from groupfit.runtime import s3
from groupfit.runtime.file_names import OUTPUT_METADATA
from groupfit.storage.interface import OpenFile, run_concurrently

MAX_SINGLE_REQUEST_BYTES = 8 << 20  # up to this size, one request is faster than boto3's multipart transfer
DELETE_BATCH_SIZE = 1000  # the limit of DeleteObjects


class _ObjectInfo(NamedTuple):
    size: int
    etag: str


class S3Storage:
    """Implements Storage for an S3 prefix. Sizes and ETags are cached, since the files of a run are immutable."""

    is_remote = True

    def __init__(self, address: str) -> None:
        self.address = address.rstrip("/")
        self._object_info: dict[str, _ObjectInfo] = {}
        self._uploaded_paths: dict[str, Path] = {}

    def read_bytes(self, name: str) -> bytes | None:
        response = self.send_request("get_object", name)
        return bytes(response["Body"]) if response else None

    def open_file(self, name: str) -> OpenFile | None:
        if name in self._uploaded_paths:
            return OpenFile(self._uploaded_paths[name].open("rb"), self.get_checksum(name))
        try:
            with ExitStack() as stack:
                file, etag = stack.enter_context(tempfile.TemporaryFile()), self.get_checksum(name)
                self._download_file(name, file)
                stack.pop_all()
                return OpenFile(file, etag)
        except s3.S3Error as error:
            if error.status == 404:
                return None
            raise

    def fetch_file(self, name: str, scratch_directory: Path) -> Path:
        path = self.get_staging_path(name, scratch_directory)
        if not path.exists():
            with tempfile.NamedTemporaryFile(dir=scratch_directory, delete=False) as file:
                self._download_file(name, file.file)
            Path(file.name).replace(path)
        return path

    def get_staging_path(self, name: str, scratch_directory: Path) -> Path:
        return scratch_directory / name.replace("/", "-")  # names contain a run id, so two outputs cannot collide

    def persist_file(self, name: str, staging_path: Path) -> None:
        with self.open_client(name) as (client, location):
            if (size := staging_path.stat().st_size) <= MAX_SINGLE_REQUEST_BYTES:
                response = client.put_object(**location, Body=staging_path.read_bytes(), Metadata=OUTPUT_METADATA)
                self._object_info[name] = _ObjectInfo(size, response["ETag"])
            else:  # boto3 aborts a failed upload, so no partial object appears
                client.upload_file(str(staging_path), **location, ExtraArgs={"Metadata": OUTPUT_METADATA})
        self._uploaded_paths[name] = staging_path

    def get_checksum(self, name: str) -> str | None:
        if name not in self._object_info and (response := self.send_request("head_object", name)):
            self._object_info[name] = _ObjectInfo(response["ContentLength"], response["ETag"])
        return self._object_info[name].etag if name in self._object_info else None

    def copy_file(self, source: str, target: str, source_checksum: str | None) -> str | None:
        self.copy_object(source, target)
        return self.get_checksum(target)  # an ETag depends on the parts in which the object was written

    def list_files(self, directory: str) -> list[str]:
        listing = {
            address.removeprefix(f"{self.address}/"): _ObjectInfo(size, etag)
            for address, size, etag in s3.list_objects(f"{self.address}/{directory}/")
        }
        self._object_info |= listing
        return list(listing)

    def list_directories(self) -> list[str]:
        with self.open_client("") as (client, location):
            pages = client.get_paginator("list_objects_v2").paginate(
                Bucket=location["Bucket"], Prefix=location["Key"], Delimiter="/"
            )
            return [item["Prefix"].split("/")[-2] for page in pages for item in page.get("CommonPrefixes", ())]

    def delete_files(self, names: Iterable[str]) -> None:
        for batch in batched(names, DELETE_BATCH_SIZE, strict=False):
            has_failed = True
            with suppress(s3.S3Error), self.open_client("") as (client, location):
                keys = [{"Key": location["Key"] + name} for name in batch]
                has_failed = client.delete_objects(Bucket=location["Bucket"], Delete={"Objects": keys}).get("Errors")
            if has_failed:  # not every service supports batch deletes, and a single request reports its own error
                run_concurrently(self, [partial(self.send_request, "delete_object", name) for name in batch])

    @contextmanager
    def open_client(self, name: str) -> Generator[tuple[Any, dict[str, str]]]:
        """Yield a boto3 client, and the Bucket and Key arguments for `name`."""
        with s3.open_client(f"{self.address}/{name}") as client:
            yield client, s3.split_address(f"{self.address}/{name}")

    def send_request(self, operation: str, name: str) -> Any:
        """Call a boto3 operation on one object and return the response, or None if the object does not exist."""
        try:
            if operation == "get_object":
                return s3.get_object(f"{self.address}/{name}")
            with self.open_client(name) as (client, location):
                return getattr(client, operation)(**location)
        except s3.S3Error as error:
            if error.status == 404 and "NoSuchBucket" not in str(error):
                return None
            raise

    def copy_object(self, source: str, target: str) -> None:
        """Copy an object on the server, marking the copy as groupfit's output."""
        with self.open_client(target) as (client, location):
            source_location = s3.split_address(f"{self.address}/{source}")
            arguments = {"Metadata": OUTPUT_METADATA, "MetadataDirective": "REPLACE"}
            if self._is_small(source):
                response = client.copy_object(CopySource=source_location, **location, **arguments)
                size = self._object_info[source].size
                self._object_info[target] = _ObjectInfo(size, response["CopyObjectResult"]["ETag"])
            else:
                client.copy(source_location, **location, ExtraArgs=arguments)

    def _is_small(self, name: str) -> bool:
        """Return whether an object is known to fit in a single request."""
        return name in self._object_info and self._object_info[name].size <= MAX_SINGLE_REQUEST_BYTES

    def _download_file(self, name: str, file: IO[bytes]) -> None:
        """Write the content of an object to `file`."""
        if self._is_small(name):
            file.write(s3.read_bytes(f"{self.address}/{name}"))
        else:
            with self.open_client(name) as (client, location):
                client.download_fileobj(**location, Fileobj=file)  # this retries truncated parts
        file.flush()
