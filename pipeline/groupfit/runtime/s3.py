"""The S3 calls that sources and outputs need, through boto3 and its standard settings.

Publishing needs conditional puts, and a refresh needs ETags and reads of one version (If-Match). pyarrow.fs offers
none of these. fsspec needs s3fs, whose aiobotocore pins botocore to a narrow range. boto3 has them all, and reads
the user's AWS settings.
"""

import io
import os
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count
from typing import Any

lazy import boto3
lazy from boto3.exceptions import Boto3Error
lazy from botocore import UNSIGNED
lazy from botocore.config import Config
lazy from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError, IncompleteReadError
lazy from urllib3.exceptions import SSLError

from groupfit.config.addresses import is_s3_url as is_s3_url
from groupfit.errors import DataError

SCHEME = "s3://"
MAX_CONCURRENT_REQUESTS = 32
HEAD_BYTES = 256 << 10  # fetching this many takes little longer than fetching one
HEAD_CACHE_BYTES = 64 << 20
MAX_READ_AHEAD_BYTES = 16 << 20

_lock = threading.Lock()


class S3Error(DataError):
    """A failed request. `status` is the HTTP status, or 0 without a response. `retried` is True if it was resent."""

    def __init__(self, message: str, status: int = 0, retried: bool = False) -> None:
        super().__init__(message)
        self.status, self.retried = status, retried


def split_address(address: str) -> dict[str, str]:
    """Return boto3's Bucket and Key arguments for an s3:// address."""
    bucket, _, key = address.removeprefix(SCHEME).partition("/")
    return {"Bucket": bucket, "Key": key}


class _Connection:
    """A boto3 client, with caches of buckets' regions and of objects' first bytes."""

    def __init__(self) -> None:
        session = boto3.Session()
        is_unsigned = os.environ.get("AWS_NO_SIGN_REQUEST", "").lower() in ("1", "true", "yes", "on")
        self.credentials = None if is_unsigned else session.get_credentials()
        signature = None if self.credentials else UNSIGNED
        pool_size = 2 * MAX_CONCURRENT_REQUESTS
        config = Config(connect_timeout=10, max_pool_connections=pool_size, signature_version=signature)
        try:
            self.client = session.client("s3", config=config)
        except ValueError:  # its message quotes the endpoint, which may contain a password
            raise S3Error("The AWS settings are not valid. Check the endpoint and the retry settings.") from None
        self.client.meta.events.register("response-received.s3", self._record_region)
        retries = self.client.meta.config.retries
        self.max_attempts: int = retries.get("total_max_attempts") or (5 if retries["mode"] == "legacy" else 3)
        self.regions: dict[str, str | None] = {}
        self.head_cache: dict[tuple[str, str], bytes] = {}  # by address and ETag
        self.cached_bytes = 0

    def _record_region(self, parsed_response: Any, context: Any, **_: Any) -> None:
        """Record a bucket's region from a response. boto3 follows a redirect to it, but polars doesn't."""
        if parsed_response and (bucket := context.get("input_params", {}).get("Bucket")):
            headers = parsed_response.get("ResponseMetadata", {}).get("HTTPHeaders", {})
            region = headers.get("x-amz-bucket-region") or parsed_response.get("Error", {}).get("Region")
            self.regions[bucket] = region or self.regions.get(bucket)


_create_cached_connection = cache(_Connection)


def _get_connection() -> _Connection:
    with _lock:
        return _create_cached_connection()


def reset_connection() -> None:
    """Discard the cached connection, so that the next call reads the AWS settings again."""
    _create_cached_connection.cache_clear()


@contextmanager
def open_client(address: str) -> Generator[Any]:
    """Yield a boto3 client, and convert its errors into S3Errors that name `address`.

    The service's own message is omitted, because it can quote an access key.
    """
    try:
        yield _get_connection().client
    except (ClientError, BotoCoreError, Boto3Error) as error:
        response = getattr(error, "response", None) or getattr(error.__context__, "response", None)
        if isinstance(response, dict) and "Error" in response:
            metadata = response["ResponseMetadata"]
            status = metadata.get("HTTPStatusCode", 0)
            message = f"{address}: S3 returned {response['Error'].get('Code')} (HTTP {status})."
            if status == 403 and not _get_connection().credentials:
                message += " The request was unsigned: no AWS credentials were found, or AWS_NO_SIGN_REQUEST is set."
            raise S3Error(message, status, metadata.get("RetryAttempts", 0) > 0) from None
        raise S3Error(f"{address}: {type(error).__name__}. Check the AWS credentials and endpoint settings.") from None


def list_objects(prefix: str) -> Iterator[tuple[str, int, str]]:
    """Yield the address, size and ETag of every object whose address starts with `prefix`."""
    bucket, key = split_address(prefix).values()
    with open_client(prefix) as client:
        for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=key):
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):
                    yield f"{SCHEME}{bucket}/{item['Key']}", item["Size"], item["ETag"]


def get_object(address: str, **arguments: Any) -> dict[str, Any]:
    """Return GetObject's response, with its Body as bytes. Retry a truncated body, which botocore doesn't."""
    with open_client(address) as client:
        for attempt in count(1):
            response: dict[str, Any] = client.get_object(**split_address(address), **arguments)
            try:
                return response | {"Body": response["Body"].read()}
            except HTTPClientError, IncompleteReadError, SSLError:
                if attempt >= _get_connection().max_attempts:
                    break
                time.sleep(min(0.05 * 2**attempt, 20))
    raise S3Error(f"{address}: the download was truncated on every attempt. Raise AWS_MAX_ATTEMPTS to retry more.")


def read_bytes(address: str, **arguments: Any) -> bytes:
    """Return the content of an object, or of the Range given in GetObject's `arguments`."""
    content: bytes = get_object(address, **arguments)["Body"]
    return content


def read_head(address: str, etag: str) -> bytes:
    """Return the first HEAD_BYTES of an object. They are cached: its format, header and sample each need them."""
    connection = _get_connection()
    head_cache = connection.head_cache
    if (head := head_cache.get((address, etag))) is None:
        head = read_bytes(address, Range=f"bytes=0-{HEAD_BYTES - 1}", IfMatch=etag)
        with _lock:
            connection.cached_bytes += len(head) - len(head_cache.get((address, etag), b""))
            head_cache[address, etag] = head
            while connection.cached_bytes > HEAD_CACHE_BYTES:
                connection.cached_bytes -= len(head_cache.pop(next(iter(head_cache))))
    return head


def build_polars_options(address: str) -> dict[str, Any]:
    """Return the arguments that make polars read `address` with boto3's credentials, endpoint and retries."""
    with open_client(address) as client:
        connection, location = _get_connection(), split_address(address)
        credentials: Any = connection.credentials
        if location["Bucket"] not in connection.regions:  # as on a Dask worker
            client.head_object(**location)

        def get_credentials() -> tuple[dict[str, str], int | None]:
            frozen = credentials.get_frozen_credentials()
            keys = {"aws_access_key_id": frozen.access_key, "aws_secret_access_key": frozen.secret_key}
            # An expiry in the past makes polars call this for each request, which renews temporary keys.
            return (keys | {"aws_session_token": frozen.token}, 0) if frozen.token else (keys, None)

        region = connection.regions.get(location["Bucket"]) or client.meta.region_name
        options = {
            "aws_region": "us-east-1" if region in (None, "aws-global") else region,
            "aws_skip_signature": "false" if credentials else "true",
            "max_retries": connection.max_attempts - 1,
        }
        if not client.meta.endpoint_url.endswith(".amazonaws.com"):
            options |= {"aws_endpoint_url": client.meta.endpoint_url, "aws_allow_http": "true"}
        return {"storage_options": options, "credential_provider": get_credentials if credentials else None}


class S3ObjectReader(io.RawIOBase):
    """One version of an object as a seekable file. The read-ahead grows while reads are sequential."""

    def __init__(self, address: str, size: int, etag: str) -> None:
        self.address, self.size, self.etag, self.position = address, size, etag, 0
        self._buffer_offset, self._buffer = 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        if self.position >= self.size:
            return 0
        if not 0 <= self.position - self._buffer_offset < len(self._buffer):
            self._fill_buffer(len(buffer))
        content = memoryview(self._buffer)[self.position - self._buffer_offset :][: len(buffer)]
        memoryview(buffer).cast("B")[: len(content)] = content
        self.position += len(content)
        return len(content)

    def _fill_buffer(self, length: int) -> None:
        """Buffer at least `length` bytes from the current position."""
        if self.size <= HEAD_BYTES or (self.position == 0 and length <= HEAD_BYTES):
            self._buffer_offset, self._buffer = 0, read_head(self.address, self.etag)
            return
        if self.position == self._buffer_offset + len(self._buffer):
            length = max(length, min(4 * len(self._buffer), MAX_READ_AHEAD_BYTES))
        byte_range = f"bytes={self.position}-{min(self.size, self.position + length) - 1}"
        self._buffer_offset, self._buffer = self.position, read_bytes(self.address, Range=byte_range, IfMatch=self.etag)
