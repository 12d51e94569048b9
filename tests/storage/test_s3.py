import io
import uuid

import boto3
import polars as pl
import pytest
from botocore.exceptions import ClientError, ReadTimeoutError

import groupfit
from groupfit.runtime import s3
from groupfit.sources.readers.parquet import ParquetReader
from groupfit.storage import s3 as s3_storage
from groupfit.storage import s3_committer
from groupfit.storage.s3_committer import S3Committer
from oracle import assert_same_fits, make_regression_data

MODEL = {"x": "x", "y": "y", "by": "g"}


class MockBucket:
    def __init__(self):
        self.client, self.name = boto3.Session().client("s3"), uuid.uuid4().hex
        self.client.create_bucket(Bucket=self.name)

    def __truediv__(self, key):
        return f"s3://{self.name}/{key}"

    def put_frame(self, key, data):
        content = io.BytesIO()
        data.write_csv(content) if key.endswith(".csv") else data.write_parquet(content)
        self.client.put_object(Bucket=self.name, Key=key, Body=content.getvalue())

    def read_fits(self):
        return pl.read_parquet(self.client.get_object(Bucket=self.name, Key="out/fits.parquet")["Body"].read())

    def list_outputs(self):
        return [item[0] for item in s3.list_objects(self / "out/")]


@pytest.fixture
def bucket(mock):
    return MockBucket()


@pytest.mark.parametrize("token", ["", "dummy-token"])
def test_prefixes_globs_and_objects_are_read_as_sources(bucket, monkeypatch, token):
    monkeypatch.setenv("AWS_SESSION_TOKEN", token)
    monkeypatch.setattr(ParquetReader, "_read_with_pyarrow", lambda *_: pytest.fail("polars could not read from S3"))
    for key in ("d/m=01/a.parquet", "d/m=2/b [1].parquet", "d/m=2/c.csv", "d/_temporary/e.parquet", "d2/f.parquet"):
        bucket.put_frame(key, make_regression_data(0))

    def list_file_rows(source):
        return groupfit.fit(bucket / source, x="x", y="y", by="m", by_file=True).fits.select("file", "m", "n").rows()

    expected = [("m=01/a.parquet", "01", 300), ("m=2/b [1].parquet", "2", 300), ("m=2/c.csv", "2", 300)]
    assert list_file_rows("d") == list_file_rows("d/") == list_file_rows("d/**") == expected
    assert list_file_rows("d/*/*.parquet") == expected[:2]
    assert list_file_rows("d/m=2/b [1].parquet") == [("b [1].parquet", 2, 300)]
    with pytest.raises(groupfit.DataError, match="no such file"):
        list_file_rows("d/m=")
    bucket.put_frame("d/_delta_log/0.json", make_regression_data(0))
    for source in ("", "d", "d/m=2"):
        with pytest.raises(groupfit.DataError, match="Delta"):
            list_file_rows(source)


@pytest.mark.slow
def test_listing_spans_several_pages(bucket):
    for index in range(1003):
        bucket.client.put_object(Bucket=bucket.name, Key=f"d/{index}.log", Body=b"")
    bucket.put_frame("d/z.parquet", make_regression_data(0))
    summary = groupfit.fit(bucket / "d", **MODEL).summary
    assert (summary["rows_used"], summary["files_ignored"]) == (300, 1003)


@pytest.mark.slow
def test_refresh_uses_etags_and_every_command_reads_the_output(bucket, cli):
    def refresh_and_compare(*seeds):
        result = groupfit.fit(bucket / "d", out=bucket / "out", keep_runs=2, **MODEL)
        assert_same_fits(bucket.read_fits(), groupfit.fit(pl.concat(map(make_regression_data, seeds)), **MODEL).fits)
        return result.summary["files_read"], result.summary["files_reused"]

    bucket.put_frame("d/a.parquet", make_regression_data(0))
    assert (refresh_and_compare(0), refresh_and_compare(0)) == ((1, 0), (0, 1))
    bucket.put_frame("d/b.csv", make_regression_data(1))
    assert refresh_and_compare(0, 1) == (1, 1)
    bucket.put_frame("d/a.parquet", make_regression_data(2))
    assert refresh_and_compare(1, 2) == (1, 1)
    assert sum(key.endswith("/fits.parquet") for key in bucket.list_outputs()) == 3

    assert groupfit.load(bucket / "out").fits.equals(bucket.read_fits())
    assert cli("query", bucket / "", "SELECT sum(n) AS n FROM out.fits", "--format", "csv").stdout == "n\n600\n"
    assert groupfit.rollup(bucket / "out", out=bucket / "all").fits["n"].to_list() == [600]
    groupfit.predict(bucket / "out", bucket / "d", out=bucket / "scored.parquet")
    assert groupfit.fit(bucket / "scored.parquet", x="x", y="residual").fits["slope"][0] == pytest.approx(0, abs=1e-9)
    groupfit.report(bucket / "out", out=bucket / "report.html")


@pytest.mark.parametrize("has_previous_run", [False, True])
@pytest.mark.slow
def test_of_two_racing_runs_one_wins(bucket, cli, monkeypatch, has_previous_run):
    bucket.put_frame("d/a.parquet", make_regression_data(0))
    if has_previous_run:
        groupfit.fit(bucket / "d", x="z", y="y", out=bucket / "out")
    commit_pointer = S3Committer.commit_pointer

    def commit_after_competitor(*arguments):
        cli("fit", bucket / "d", "--x", "x", "--y", "y", "--out", bucket / "out", "--keep-runs", 1)
        commit_pointer(*arguments)

    monkeypatch.setattr(S3Committer, "commit_pointer", commit_after_competitor)
    with pytest.raises(groupfit.BusyError) as caught:
        groupfit.fit(bucket / "d", out=bucket / "out", **MODEL)
    assert caught.value.exit_code == 75
    assert len(bucket.read_fits()) == len(groupfit.load(bucket / "out").fits) == 1
    assert sum(key.endswith("/fits.parquet") for key in bucket.list_outputs()) == 2


@pytest.mark.parametrize("name", ["fits.parquet", "stats.parquet", "inputs.json", "run.json", "CURRENT"])
def test_a_failed_upload_publishes_nothing(bucket, monkeypatch, name):
    bucket.put_frame("d/a.parquet", make_regression_data(0))
    groupfit.fit(bucket / "d", out=bucket / "out", **MODEL)
    before, keys = bucket.read_fits(), bucket.list_outputs()

    def reject_put(params, **_):
        if params["Key"].endswith(name):
            error = {"Code": "InvalidAccessKeyId", "Message": "dummy-id is unknown"}
            raise ClientError({"Error": error, "ResponseMetadata": {"HTTPStatusCode": 403}}, "PutObject")

    s3.reset_connection()
    monkeypatch.setattr(s3, "reset_connection", lambda: None)
    with s3.open_client("") as client:
        client.meta.events.register("provide-client-params.s3.PutObject", reject_put)
    with pytest.raises(groupfit.DataError, match="InvalidAccessKeyId") as caught:
        groupfit.fit(bucket / "d", x="z", y="y", out=bucket / "out")
    assert "dummy" not in str(caught.value)
    assert bucket.read_fits().equals(before)
    assert bucket.list_outputs() == keys


def test_foreign_file_missing_bucket_and_credentials_in_url_are_rejected(bucket):
    bucket.put_frame("out/fits.parquet", make_regression_data(0))
    with pytest.raises(groupfit.DataError, match="not written by groupfit"):
        groupfit.fit(make_regression_data(0), out=bucket / "out", **MODEL)
    with pytest.raises(groupfit.DataError, match="NoSuchBucket"):
        groupfit.fit("s3://absent/d", **MODEL)
    with pytest.raises(groupfit.UsageError, match="can't contain credentials") as caught:
        groupfit.fit("s3://id:hunter2@bucket/d", **MODEL)
    assert "hunter2" not in str(caught.value)


def fail_commits(monkeypatch, statuses):
    """Fail the next puts of the pointer with `statuses`, the first after a retry. Return a list that records them."""
    failed_puts = []

    def fail_put(params, **_):
        if params["Key"] == "out/CURRENT" and statuses:
            failed_puts.append(dict(params))
            if not (status := statuses.pop()):
                raise ReadTimeoutError(endpoint_url="")
            response_metadata = {"HTTPStatusCode": status, "RetryAttempts": int(len(failed_puts) == 1)}
            raise ClientError({"Error": {"Code": "Failed"}, "ResponseMetadata": response_metadata}, "PutObject")

    s3.reset_connection()
    monkeypatch.setattr(s3, "reset_connection", lambda: None)
    monkeypatch.setattr(s3_committer, "RETRY_DELAYS_SECONDS", [0] * 3)
    with s3.open_client("") as client:
        client.meta.events.register("provide-client-params.s3.PutObject", fail_put)
    return failed_puts


def test_a_conflict_is_retried(bucket, monkeypatch):
    fail_commits(monkeypatch, [409, 409])
    groupfit.fit(make_regression_data(0), out=bucket / "out", **MODEL)
    assert groupfit.load(bucket / "out").fits.equals(bucket.read_fits())


@pytest.mark.parametrize("statuses", [[409] * 3, [503], [None]], ids=str)
def test_files_of_an_uncertain_commit_are_retained(bucket, monkeypatch, statuses):
    groupfit.fit(make_regression_data(0), x="z", y="y", out=bucket / "out")
    failed_puts = fail_commits(monkeypatch, statuses)
    with pytest.raises(groupfit.DataError, match="may still take effect"):
        groupfit.fit(make_regression_data(0), out=bucket / "out", **MODEL)
    bucket.client.put_object(**failed_puts[0])
    assert len(groupfit.load(bucket / "out").stats) == 5


def test_loaded_result_survives_deletion_of_its_run_and_is_verified(bucket):
    groupfit.fit(make_regression_data(0), out=bucket / "out", **MODEL)
    result = groupfit.load(bucket / "out")
    groupfit.fit(make_regression_data(0), x="z", y="y", out=bucket / "out", keep_runs=1)
    assert len(result.fits) == len(result.stats) == 5
    [stats] = [name for name in bucket.list_outputs() if "/runs/" in name and name.endswith("/stats.parquet")]
    bucket.put_frame(s3.split_address(stats)["Key"], result.stats)
    with pytest.raises(groupfit.DataError, match="fails its checksum"):
        groupfit.predict(bucket / "out", make_regression_data(1))


def test_a_users_file_with_the_name_of_a_table_is_data(bucket):
    for seed, name in enumerate(("a", "terms")):
        bucket.put_frame(f"d/{name}.parquet", make_regression_data(seed))
    for _ in range(3):
        summary = groupfit.fit(bucket / "d", out=bucket / "d", **MODEL).summary
        assert (summary["rows_used"], summary["files_ignored"]) == (600, 0)


def test_fit_result_survives_deletion_of_its_run(bucket):
    result = groupfit.fit(make_regression_data(0), out=bucket / "out", **MODEL)
    groupfit.fit(make_regression_data(0), x="z", y="y", out=bucket / "out", keep_runs=1)
    assert len(result.fits) == len(result.stats) == 5


def test_large_files_use_managed_transfers(bucket, monkeypatch):
    monkeypatch.setattr(s3_storage, "MAX_SINGLE_REQUEST_BYTES", 0)
    for seed in (0, 1, 1):
        bucket.put_frame(f"d/{seed}.parquet", make_regression_data(seed))
        result = groupfit.fit(bucket / "d", out=bucket / "out", **MODEL)
    assert result.summary["files_reused"] == 2
    assert result.stats["n"].sum() == bucket.read_fits()["n"].sum() == 600
