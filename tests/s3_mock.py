"""A mock S3 server on loopback that counts requests, and jobs whose request counts are tested."""

import gzip
import io
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Generator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import boto3
import numpy as np
import polars as pl
import pyarrow.parquet as pq
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug import Request, Response
from werkzeug.serving import make_server

import groupfit
from groupfit.runtime import s3

type Job = Callable[[], object]


class MockS3Server:
    """moto, with a request counter. A request's depth is 1 + the maximum depth of those completed before it began."""

    def __init__(self) -> None:
        self.delay_seconds, self.request_count, self.depth = 0.0, 0, 0
        self.rewrite_response: Callable[[Request, Response], Response] = lambda _, response: response
        self._moto, self._lock = DomainDispatcherApplication(create_backend_app), threading.Lock()

    def __call__(self, environ: Any, start_response: Any) -> Any:
        depth = self.depth + 1
        time.sleep(self.delay_seconds)
        with self._lock:
            response = self.rewrite_response(Request(environ), Response.from_app(self._moto, environ, buffered=True))
            self.request_count, self.depth = self.request_count + 1, max(self.depth, depth)
        return response(environ, start_response)

    def count_requests(self, job: Job, delay: float) -> tuple[int, int]:
        """Run `job` with `delay` seconds of latency. Return the number of sequential requests, and the total."""
        self.delay_seconds, self.request_count, self.depth = delay, 0, 0
        job()
        self.delay_seconds = 0
        return self.depth, self.request_count


@contextmanager
def serve_s3() -> Generator[MockS3Server]:
    """Start the server, and point the AWS environment variables at it."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, mock := MockS3Server(), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_ACCESS_KEY_ID": "dummy-id",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
    }
    try:
        with patch.dict(os.environ, environment, clear=True):
            s3.reset_connection()
            yield mock
    finally:
        s3.reset_connection()
        server.shutdown()


def make_rows(seed: int, row_count: int = 100) -> pl.DataFrame:
    x, y = np.random.default_rng(seed).normal(size=(2, row_count))
    return pl.DataFrame({"x": x, "y": y, "t": pl.Series(np.arange(row_count) % 2 * 10**9).cast(pl.Datetime("us"))})


def encode_parquet(frame: pl.DataFrame, **options: Any) -> bytes:
    pq.write_table(frame.to_arrow(), content := io.BytesIO(), **options)
    return content.getvalue()


def upload_directory(objects: dict[str, bytes], **options: str) -> str:
    """Upload `objects` below a prefix of a new bucket, and return the address of that prefix."""
    client, bucket = boto3.Session().client("s3"), uuid.uuid4().hex
    client.create_bucket(Bucket=bucket)
    for name, content in objects.items():
        client.put_object(Bucket=bucket, Key=f"d/{name}", Body=content, **options)
    return f"s3://{bucket}/d"


def fit_line(source: Any, **options: Any) -> Any:
    return groupfit.fit(source, x="x", y="y", **options)


def make_gzip_job(mock: MockS3Server) -> Job:
    source = upload_directory({"a.csv.gz": gzip.compress(make_rows(0, 250_000).write_csv().encode(), 1)})
    return lambda: fit_line(f"{source}/a.csv.gz")


def make_int96_job(mock: MockS3Server) -> Job:
    source = upload_directory(
        {f"{seed}.parquet": encode_parquet(make_rows(seed), use_deprecated_int96_timestamps=True) for seed in range(60)}
    )
    return lambda: fit_line(source, by="t")


def redirect_to_region(request: Request, response: Response) -> Response:
    """Redirect a request that is not signed for eu-west-1, as AWS would. moto accepts any region."""
    if "/eu-west-1/" in request.headers["Authorization"]:
        return response
    return Response("<Error><Code>PermanentRedirect</Code></Error>", 301, {"x-amz-bucket-region": "eu-west-1"})


def make_other_region_job(mock: MockS3Server) -> Job:
    source = upload_directory({f"{seed}.parquet": encode_parquet(make_rows(seed)) for seed in range(60)})
    mock.rewrite_response = redirect_to_region
    return lambda: fit_line(source)


def make_unchanged_job(mock: MockS3Server) -> Job:
    source, out = upload_directory({f"{seed:06}_0": encode_parquet(make_rows(seed)) for seed in range(60)}), "out"
    fit_line(source, out=out)
    return lambda: fit_line(source, out=out)


def make_publish_job(mock: MockS3Server) -> Job:
    source = upload_directory({"a.parquet": encode_parquet(make_rows(0))})
    return lambda: fit_line(f"{source}/a.parquet", out=f"{source}-out")


READ_JOBS = {
    "a 5 MB `.csv.gz`": make_gzip_job,
    "60 files with an INT96 column": make_int96_job,
    "60 files in another region": make_other_region_job,
    "an unchanged prefix of 60 files without extensions": make_unchanged_job,
}
