import errno
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import groupfit
from groupfit.storage import runs
from oracle import assert_same_fits, make_regression_data


def publish_fit(seed=0, **options):
    return groupfit.fit(
        make_regression_data(seed), **{"x": "x", "y": "y", "by": "g", "out": "out", "keep_runs": 1} | options
    )


def forbid_links(patch):
    def raise_unsupported(*_, **__):
        raise OSError(errno.EPERM, "no links")

    for name in ("symlink", "link"):
        patch.setattr(os, name, raise_unsupported)
    patch.setattr(runs, "DESCRIPTOR_DIRECTORY", "absent")


def assert_stable_paths_match(result, has_symlinks=False):
    assert pl.read_parquet("out/fits.parquet").equals(result.fits)
    assert groupfit.load("out").stats.equals(pl.read_parquet("out/stats.parquet"))
    assert any(path.is_symlink() for path in Path("out").rglob("*")) == has_symlinks
    assert len(os.listdir("out/_groupfit/runs")) == 1


@pytest.mark.slow
def test_command_needs_no_posix_only_feature():
    def run_command(*arguments):
        command = [sys.executable, Path(__file__).with_name("without_posix.py"), *arguments]
        process = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert process.returncode == 0, process.stderr
        return process.stdout

    Path("data").mkdir()
    for seed in range(2):
        make_regression_data(seed).write_parquet(f"data/{seed}.parquet")
        run_command("fit", "data", "--x", "x", "--y", "y", "--by", "g", "--out", "out", "--keep-runs", "1")
    assert run_command("query", "out", "SELECT sum(n) AS n FROM fits", "--format", "csv") == "n\n600\n"
    assert groupfit.load("out").summary["files_reused"] == 1
    assert_stable_paths_match(groupfit.load("out"))


@pytest.mark.parametrize("symlinks", [True, False])
def test_output_moves_between_file_systems_with_and_without_symlinks(root, monkeypatch, symlinks):
    shutil.copytree(root / "tests/storage/format_1", "out", symlinks=symlinks)
    with monkeypatch.context() as patch:
        forbid_links(patch)
        assert len(groupfit.load("out").stats) == 2
        assert_stable_paths_match(publish_fit(1, x=["x", "z"]))
        assert_stable_paths_match(publish_fit(2))
        assert not os.path.lexists("out/terms.parquet")
    assert_stable_paths_match(publish_fit(3), has_symlinks=True)
    assert all(Path("out", name).is_symlink() for name in ("fits.parquet", "run.json", "CURRENT"))


@pytest.mark.slow
def test_next_run_repairs_an_interrupted_commit(monkeypatch):
    forbid_links(monkeypatch)
    replace, remaining_calls = os.replace, 0

    def replace_with_fault(*arguments):
        nonlocal remaining_calls
        if (remaining_calls := remaining_calls - 1) == 0:
            raise OSError(errno.ENOSPC, "full")
        replace(*arguments)

    monkeypatch.setattr(os, "replace", replace_with_fault)
    expected = [publish_fit(seed, out=None).fits for seed in range(3)]
    for first, second in itertools.product(range(1, 5), (2, 3)):
        assert_stable_paths_match(publish_fit(0))
        for seed, step in ((1, first), (2, second)):
            remaining_calls = step
            with pytest.raises(groupfit.DataError, match="full"):
                publish_fit(seed)
            if step > 1:
                assert_same_fits(groupfit.load("out").fits, expected[seed])
    assert_stable_paths_match(publish_fit(0))


def test_foreign_file_is_preserved(monkeypatch):
    forbid_links(monkeypatch)
    publish_fit()
    Path("out/terms.parquet").write_text("mine")
    publish_fit(1)
    with pytest.raises(groupfit.DataError, match="not written by groupfit"):
        publish_fit(x=["x", "z"])
    assert Path("out/terms.parquet").read_text() == "mine"
