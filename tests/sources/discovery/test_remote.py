"""Reading sources from a mock S3 server: latency, retries, regions and permissions."""

import pytest
from werkzeug import Response

import groupfit
import s3_mock
from groupfit.runtime import s3
from groupfit.sources.readers import parquet, parquet_metadata
from oracle import assert_same_fits

ROWS = s3_mock.make_rows(0)


@pytest.fixture(params=["small", "large"])
def object_size(request, monkeypatch):
    """polars reads large objects by itself, and must not need the fallback."""
    monkeypatch.setattr(parquet.ParquetReader, "_read_with_pyarrow", lambda *_: pytest.fail("polars could not read"))
    if request.param == "large":
        monkeypatch.setattr(parquet_metadata, "MAX_SMALL_OBJECT_BYTES", 0)


def make_error_response(code, status):
    return Response(f"<Error><Code>{code}</Code><Message>dummy-id</Message></Error>", status)


def upload_one_file(**options):
    return s3_mock.upload_directory({"a.parquet": s3_mock.encode_parquet(ROWS)}, **options)


def assert_reads_all_rows(source):
    assert_same_fits(s3_mock.fit_line(source).fits, s3_mock.fit_line(ROWS).fits)


@pytest.mark.slow
@pytest.mark.parametrize("job", s3_mock.READ_JOBS)
def test_read_makes_few_sequential_requests(mock, job):
    # The long delay keeps requests that are sent together overlapping, even on a busy machine.
    assert mock.count_requests(s3_mock.READ_JOBS[job](mock), 0.3)[0] < 20


def test_rows_keep_their_files_when_the_head_cache_is_full(monkeypatch, mock):
    monkeypatch.setattr(s3, "HEAD_CACHE_BYTES", 5000)
    monkeypatch.setattr(s3, "MAX_CONCURRENT_REQUESTS", 2)
    source = s3_mock.upload_directory({str(n): s3_mock.encode_parquet(s3_mock.make_rows(n, 10 + n)) for n in range(7)})
    assert s3_mock.fit_line(source, by_file=True).fits["n"].to_list() == list(range(10, 17))
    assert s3._get_connection().cached_bytes <= 5000


def test_read_ahead_gives_the_same_rows(mock):
    assert_same_fits(s3_mock.make_gzip_job(mock)().fits, s3_mock.fit_line(s3_mock.make_rows(0, 250_000)).fits)


@pytest.mark.parametrize("token", ["", "dummy-token"])
def test_bucket_in_another_region_is_read(monkeypatch, mock, object_size, token):
    monkeypatch.setenv("AWS_SESSION_TOKEN", token)
    source, mock.rewrite_response = upload_one_file(), s3_mock.redirect_to_region
    assert_reads_all_rows(source)


@pytest.mark.parametrize("failure", ["truncated", "SlowDown"])
@pytest.mark.parametrize("attempts", [2, 3])
def test_retries_follow_aws_max_attempts(monkeypatch, mock, failure, attempts):
    source, failures = upload_one_file(), [failure] * 2
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", str(attempts))
    monkeypatch.setenv("AWS_RETRY_MODE", "standard")

    def inject_failure(request, response):
        if "Range" in request.headers and failures:
            if failures.pop() == "SlowDown":
                return make_error_response("SlowDown", 503)
            response.response = [response.get_data()[:10]]
        return response

    mock.rewrite_response = inject_failure
    if attempts == 3:
        assert_reads_all_rows(source)
    else:
        with pytest.raises(groupfit.DataError, match=failure) as caught:
            s3_mock.fit_line(source)
        assert "dummy" not in str(caught.value)


def test_retry_mode_follows_aws_retry_mode(monkeypatch, mock):
    monkeypatch.setenv("AWS_RETRY_MODE", "adaptive")
    with s3.open_client("") as client:
        assert client.meta.config.retries["mode"] == "adaptive"


@pytest.mark.parametrize(("suffix", "can_list"), [("", True), ("/", True), ("/*.parquet", True), ("/a.parquet", False)])
def test_source_is_read_with_minimal_permissions(mock, object_size, suffix, can_list):
    def enforce_policy(request, response):
        is_listing_allowed = can_list and request.args.get("prefix", "").startswith("d/")
        return (
            response
            if is_listing_allowed or request.path.endswith("/d/a.parquet")
            else make_error_response("AccessDenied", 403)
        )

    source, mock.rewrite_response = upload_one_file(), enforce_policy
    assert_reads_all_rows(source + suffix)


@pytest.mark.parametrize("has_credentials", [False, True])
def test_public_bucket_is_read_with_unsigned_requests(monkeypatch, mock, object_size, has_credentials):
    source = upload_one_file(ACL="public-read")
    with monkeypatch.context() as settings:
        if has_credentials:
            settings.setenv("AWS_NO_SIGN_REQUEST", "YES")
        else:
            settings.delenv("AWS_ACCESS_KEY_ID")
            settings.delenv("AWS_SECRET_ACCESS_KEY")
        mock.rewrite_response = lambda request, response: (
            make_error_response("Signed", 400) if "Authorization" in request.headers else response
        )
        assert_reads_all_rows(source)
        mock.rewrite_response = lambda *_: make_error_response("AccessDenied", 403)
        with pytest.raises(groupfit.DataError, match="unsigned"):
            s3_mock.fit_line(source)
