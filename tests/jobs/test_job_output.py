import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import boto3
import duckdb
import polars as pl
import pytest

import groupfit
from groupfit.jobs import attempts
from groupfit.results import job_views
from groupfit.storage.job_table import JobRow, read_job_rows, update_job_table
from groupfit.storage.runs import open_storage

JOB = '[fits."${n}"]\nfor_each = { n = ["a", "b", "c"] }\nsource = "${n}.csv"\nx = "x"\ny = "y"\n'


def make_line(slope, **columns):
    return pl.DataFrame({"x": range(10), "y": [slope * x + x % 2 * 1e-12 for x in range(10)], **columns})


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.s3)])
def out(request, tmp_path):
    if request.param == "local":
        return "out"
    request.getfixturevalue("mock")
    bucket = f"job-{abs(hash(tmp_path))}"
    boto3.Session().client("s3").create_bucket(Bucket=bucket)
    return f"s3://{bucket}/out"


def write_job(out="out"):
    Path("job.toml").write_text(f'out = "{out}"\n{JOB}')
    for slope, name in enumerate("abc"):
        make_line(slope).write_csv(f"{name}.csv")


def test_job_records_failures_beside_the_served_run(out):
    write_job(out)
    Path("c.csv").unlink()
    with pytest.raises(groupfit.JobError) as first:
        groupfit.run("job.toml")
    make_line(5).write_csv("a.csv")
    make_line(5).drop("y").write_csv("b.csv")
    with pytest.raises(groupfit.JobError):
        groupfit.run("job.toml", only=["a", "b"])
    a, b, c = read_job_rows(open_storage(out)).values()
    assert groupfit.query(out, "FROM job").rows() == [a, b, c]
    assert (a.status, a.error, a.run_id) == ("ok", None, groupfit.load(f"{out}/a").summary["run_id"])
    assert (b.status, b.run_id) == ("failed", first.value.results["b"].summary["run_id"])
    assert 'no column "y"' in b.error and b.finished_at < b.attempted_at
    assert (c.status, c.run_id, c.finished_at) == ("failed", None, None) and c.attempted_at < a.attempted_at
    sql = (
        "SELECT fit, status, round(change, 6) FROM job LEFT JOIN (FROM changes WHERE term = 'x') USING (fit) ORDER BY 1"
    )
    assert groupfit.query(out, sql).rows() == [("a", "ok", 5), ("b", "failed", None), ("c", "failed", None)]
    with pytest.raises(groupfit.DataError, match="no data file"):
        groupfit.fit(out, x="x", y="y")


def test_concurrent_updates_lose_no_row_and_keep_the_latest_attempt(out):
    now = datetime.now(UTC)
    rows = [JobRow(f"fit{index}", "failed", "error", now, None, None) for index in range(4)]
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda row: update_job_table(open_storage(out), [row], []), rows))
    update_job_table(open_storage(out), [rows[0]._replace(attempted_at=now - timedelta(hours=1))], [])
    assert list(read_job_rows(open_storage(out)).values()) == rows


def test_job_is_queryable_when_every_fit_failed():
    Path("job.toml").write_text(f'out = "out"\n{JOB}')
    with pytest.raises(groupfit.JobError):
        groupfit.run("job.toml")
    assert groupfit.query("out", "SELECT status FROM job").rows() == [("failed",)] * 3
    assert duckdb.sql("SELECT fit FROM 'out/job.parquet'").fetchall() == [("a",), ("b",), ("c",)]


def test_interrupt_records_finished_and_interrupted_fits(monkeypatch):
    write_job()
    run_fit = attempts.run_fit

    def interrupt_second_fit(options, scan_cache):
        if options.out.endswith("b"):
            assert list(read_job_rows(open_storage("out"))) == ["a"]  # what a kill at this point would leave
            raise KeyboardInterrupt
        return run_fit(options, scan_cache)

    monkeypatch.setattr(attempts, "run_fit", interrupt_second_fit)
    with pytest.raises(KeyboardInterrupt):
        groupfit.run("job.toml")
    assert duckdb.sql("SELECT fit, status FROM 'out/job.parquet'").fetchall() == [("a", "ok"), ("b", "failed")]
    run_id = groupfit.fit("b.csv", x="x", y="y", out="out/b").summary["run_id"]  # published, but never recorded
    assert groupfit.query("out", "SELECT status, run_id FROM job WHERE fit = 'b'").rows() == [("ok", run_id)]


def test_foreign_job_file_is_not_replaced():
    write_job()
    Path("out").mkdir()
    make_line(1).write_parquet("out/job.parquet")
    with pytest.raises(groupfit.DataError, match="not written by groupfit"):
        groupfit.run("job.toml")
    assert pl.read_parquet("out/job.parquet").equals(make_line(1))


def test_output_of_earlier_releases_is_spanned_and_deleted_fits_are_dropped(root):
    shutil.copytree(root / "tests/storage/format_3", "out", symlinks=True)
    shutil.copytree(root / "tests/storage/format_1", "out/first", symlinks=True)
    results = {path.name: groupfit.load(path) for path in Path("out").iterdir()}
    for view in ("fits", "terms", "runs", "changes"):
        counts = groupfit.query("out", f"SELECT fit, count(*) FROM {view} GROUP BY fit").rows()
        assert dict(counts) == {name: len(getattr(result, view)) for name, result in results.items()}
    run_ids = {name: result.summary["run_id"] for name, result in results.items()}
    assert dict(groupfit.query("out", "SELECT fit, run_id FROM job").rows()) == run_ids
    write_job()
    groupfit.run("job.toml", only="a")
    shutil.rmtree("out/line")
    groupfit.run("job.toml", only="b")
    assert set(read_job_rows(open_storage("out"))) == {*results, "a", "b"} - {"line"}


@pytest.mark.parametrize("fits_per_batch", [2, 50])
def test_union_keeps_keys_of_any_name_and_type(monkeypatch, fits_per_batch):
    monkeypatch.setattr(job_views, "FITS_PER_BATCH", fits_per_batch)
    keys = [("g", 2**60 + 1), ("g", 0.5), ("G", "007"), ("g", date(2026, 1, 31)), ("g", True), ("fit", "k"), ("h", 7)]
    for index, (name, value) in enumerate(keys):
        groupfit.fit(make_line(index, **{name: [value] * 10}), x="x", y="y", by=name, out=f"out/f{index}")
    rows = groupfit.query("out", "SELECT fit, g, fit_key, h, round(slope, 6) FROM fits ORDER BY fit").rows()
    texts = [str(2**60 + 1), "0.5", "007", "2026-01-31", "true"]
    expected = [(f"f{index}", text, None, None, index) for index, text in enumerate(texts)]
    assert rows == [*expected, ("f5", None, "k", None, 5), ("f6", None, None, 7, 6)]
    sql = "SELECT (SELECT count(*) FROM adjusted), (SELECT count(*) FROM pooled), (SELECT h FROM f6.fits)"
    assert groupfit.query("out", sql).rows() == [(14, 14, 7)]
    assert {"job", "fits"} <= set(groupfit.query("out", "SHOW TABLES").to_series())


def test_run_logs_unmatched_rows_ignored_files_and_statuses(caplog):
    Path("in").mkdir()
    Path("in/notes.pdf").write_text("text")
    make_line(1, g=[0] * 9 + [1], k=["u"] + ["m"] * 9).write_csv("in/a.csv")
    pl.DataFrame({"k": ["m"], "w": [1.0]}).write_csv("lookup.csv")
    fit = 'source = "in"\nx = "x"\ny = "y"\nby = "g"\nweights = "w"\njoin = "lookup.csv"\non = "k"'
    Path("job.toml").write_text(f'out = "out"\n[fits.a]\n{fit}')
    groupfit.run("job.toml")
    unmatched, ignored, status = (record.message for record in caplog.records if record.levelno == logging.WARNING)
    assert unmatched.startswith("a: No match: 1 row in") and '"u"' in unmatched
    assert ignored.startswith("a: Ignored 1 file") and "notes.pdf" in ignored
    assert status.startswith("a: too_few_rows: ") and "1 group" in status
