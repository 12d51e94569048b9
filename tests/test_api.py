import subprocess
import sys
from pathlib import Path

import pytest

import groupfit
from oracle import make_regression_data


@pytest.mark.parametrize(
    ("module", "call", "extra"),
    [
        ("boto3", lambda: groupfit.load("s3://bucket/out"), "s3"),
        ("distributed", lambda: groupfit.fit("a.csv", x="x", y="y", cluster="tcp://127.0.0.1:1"), "dask"),
        ("altair", lambda: groupfit.report("out", out="a.html"), "report"),
    ],
)
def test_missing_extra_error_names_install_command(monkeypatch, module, call, extra):
    Path("a.csv").write_text("x,y\n1,1\n")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(groupfit.UsageError, match=rf"pip install '\.\[{extra}\]'"):
        call()


def test_invalid_arguments_raise_usage_error():
    with pytest.raises(groupfit.UsageError, match='Did you mean "weights"'):
        groupfit.fit(make_regression_data(0), x="x", y="y", weight="w")
    with pytest.raises(groupfit.UsageError, match="The source must be a path"):
        groupfit.fit({"x": [1]}, x="x", y="y")
    with pytest.raises(groupfit.UsageError, match="by_file=True requires files"):
        groupfit.fit(make_regression_data(0), x="x", y="y", by_file=True)


@pytest.mark.slow
def test_importing_every_module_leaves_process_state_unchanged():
    program = """
import csv, importlib, logging, pkgutil
logger, field_size_limit = logging.getLogger("groupfit"), csv.field_size_limit()
import groupfit
for module in pkgutil.walk_packages(groupfit.__path__, "groupfit."):
    if module.name != "groupfit.__main__":
        importlib.import_module(module.name)
assert (logger.filters, logger.handlers, logger.level) == ([], [], logging.NOTSET)
assert csv.field_size_limit() == field_size_limit
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
