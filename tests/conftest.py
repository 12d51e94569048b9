import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

lazy import s3_mock
lazy from groupfit.execution import planning, run_metadata


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """The test's own temporary directory, as the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def root():
    """The root directory of the repository."""
    return Path(__file__).parent.parent


@pytest.fixture
def cli():
    """A function that runs the command in a subprocess, and asserts that its exit code is `code`."""

    def run_command(*arguments, code=0, **options):
        command = [sys.executable, "-m", "groupfit", *map(str, arguments)]
        process = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
        assert "Traceback" not in process.stderr
        assert process.returncode == code, process.stderr
        return process

    return run_command


@pytest.fixture
def mock(monkeypatch):
    """A mock S3 server on loopback. Its AWS settings replace those of the environment."""
    with s3_mock.serve_s3() as server:
        yield server
        monkeypatch.undo()  # before the environment is restored


@pytest.fixture
def empty_text_as_value(monkeypatch):
    """Fit as releases before 0.4.0 did, whose stored results can have an empty string as a key or a level."""
    prepare_model, add_inputs = planning.prepare_model, run_metadata.add_inputs
    monkeypatch.setattr(planning, "prepare_model", lambda *args: replace(prepare_model(*args), keeps_empty_text=True))
    monkeypatch.setattr(
        run_metadata,
        "add_inputs",
        lambda *args, **kwargs: replace(add_inputs(*args, **kwargs), empty_text_is_missing=False),
    )


def pytest_collection_modifyitems(items):
    """Mark each test that uses the S3 or the browser fixture."""
    for item in items:
        for fixture_name, marker in (("mock", "s3"), ("browser", "browser")):
            if fixture_name in item.fixturenames:
                item.add_marker(marker)
