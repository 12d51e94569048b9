from pathlib import Path

import pytest

import groupfit
from groupfit.storage import runs
from groupfit.storage.local import LocalStorage
from groupfit.storage.local_committer import LocalCommitter
from oracle import make_regression_data


def publish_run(out="out"):
    groupfit.fit(make_regression_data(0), x="x", y="y", by="g", out=out, keep_runs=1)


READERS = {
    "load": lambda out: groupfit.load(out).stats,
    "query": lambda out: groupfit.query(out, "FROM fits JOIN STATS USING (g)"),
    "rollup": lambda out: groupfit.rollup(out),
    "predict": lambda out: groupfit.predict(out, make_regression_data(1)),
    "report": lambda out: groupfit.report(out, out="report.html"),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("name", ["stats.parquet", "inputs.json"])
def test_every_reader_rejects_damaged_stats(reader, name):
    publish_run()
    path = Path("out/_groupfit/live", name)
    content = bytearray(path.read_bytes())
    content[len(content) // 10] ^= 1
    path.write_bytes(content)
    with pytest.raises(groupfit.DataError, match=f"out is damaged: {name}"):
        READERS[reader]("out")
    assert groupfit.query("out", "FROM fits").equals(groupfit.load("out").fits)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("has_symlinks", [True, False])
@pytest.mark.slow
def test_a_commit_after_any_step_of_a_reader_does_not_disturb_it(reader, has_symlinks, monkeypatch):
    if not has_symlinks:
        monkeypatch.setattr(LocalCommitter, "_has_symlink_support", lambda _: False)
        monkeypatch.setattr(runs, "DESCRIPTOR_DIRECTORY", "absent")
    remaining_calls = 0

    def commit_after_call(method):
        def call_function(*arguments):
            nonlocal remaining_calls
            result = method(*arguments)
            remaining_calls -= 1
            if remaining_calls == 0:
                publish_run()
            return result

        return call_function

    publish_run()
    for name in ("read_bytes", "open_file"):
        monkeypatch.setattr(LocalStorage, name, commit_after_call(getattr(LocalStorage, name)))
    for step in range(1, 99):
        remaining_calls = step
        READERS[reader]("out")
        if remaining_calls > 0:
            break
    assert 5 < step < 98
