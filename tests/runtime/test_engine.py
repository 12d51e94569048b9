import subprocess
import sys
import tempfile
from pathlib import Path

from groupfit.config.options import ResourceOptions
from groupfit.runtime import database, scratch
from groupfit.runtime.engine import start_engine


def test_default_budgets_respect_the_cgroup_memory_limit(monkeypatch):
    Path("v2").write_text("max\n")
    Path("v1").write_text("600000000\n")
    monkeypatch.setattr(database, "CGROUP_MEMORY_LIMIT_PATHS", ["absent", "v2", "v1"])
    with start_engine(ResourceOptions(), private=True) as engine:
        assert (engine.memory_bytes, engine.thread_count) == (300_000_000, 1)


def test_scratch_directory_is_private_and_only_abandoned_ones_are_removed(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    Path(f"{scratch.SCRATCH_PREFIX}dead/spill").mkdir(parents=True)
    with scratch.create_scratch_directory() as first:
        (first / "spill").mkdir()
        with scratch.create_scratch_directory() as second:
            assert set(tmp_path.iterdir()) == {first, second}
            assert second.stat().st_mode & 0o077 == 0
    assert not list(tmp_path.iterdir())


def test_forked_child_gets_an_error_that_recommends_spawn():
    program = """
import multiprocessing, polars as pl, groupfit
def fit(_): return groupfit.fit(pl.DataFrame({"x": [1, 2], "y": [1, 3]}), x="x", y="y").fits["n"][0]
fit(0)
with multiprocessing.get_context("fork").Pool(1) as pool: pool.map(fit, [0])
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert 'get_context("spawn")' in process.stderr


def test_scratch_directory_of_another_host_is_kept(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    host_tag = scratch._compute_host_tag()
    monkeypatch.setattr(scratch.platform, "node", lambda: "elsewhere")
    other_host_directory = Path(f"{scratch.SCRATCH_PREFIX.replace(host_tag, scratch._compute_host_tag())}live/spill")
    other_host_directory.mkdir(parents=True)
    with scratch.create_scratch_directory():
        assert other_host_directory.exists()
