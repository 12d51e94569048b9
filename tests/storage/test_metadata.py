import json
from pathlib import Path

import pytest

import groupfit
from oracle import make_regression_data

TABLE_KEYS = [
    *("format_version", "model", "has_adaptive_se", "has_holdout_x_keys"),
    *("x_types", "time_type", "time_zone", "totals", "level_orders", "scaled_terms", "keys"),
    *("run_id", "groups", "groups_by_status", "rows_used", "rows_dropped", "rows_undefined", "rows_held_out"),
    "rows_unscored",
]
SOURCE_KEYS = ["sources", "reading", "empty_text_is_missing"]
FILE_KEYS = ["files_read", "files_reused", "files_ignored"]
DIAGNOSTIC_KEYS = ["first_ignored", "total_rows", "keys_differing_in_case", "unmatched"]
EXECUTION_KEYS = ["started_at", "finished_at", "seconds", "versions", "since_last_run"]


def read_run_json(directory):
    return json.loads(Path(directory, "run.json").read_text())


@pytest.mark.parametrize("name", ["format_1", "format_2/weighted"])
def test_summary_of_an_older_format_equals_its_file(root, name):
    directory = root / "tests/storage" / name
    assert groupfit.load(directory).summary == read_run_json(directory)


def test_each_kind_of_run_has_its_own_keys_in_order():
    make_regression_data(0).write_parquet("a.parquet")
    model = {"x": "x", "y": "y", "by": "g"}
    fit_keys = [*TABLE_KEYS, *SOURCE_KEYS, *FILE_KEYS, *DIAGNOSTIC_KEYS, *EXECUTION_KEYS]
    assert list(groupfit.fit("a.parquet", **model).summary) == fit_keys
    for files_read in (1, 0):
        summary = groupfit.fit("a.parquet", out="out", **model).summary
        assert summary == read_run_json("out")
        assert (list(summary), summary["files_read"]) == ([*fit_keys, "earlier_runs"], files_read)
    rollup_keys = [*TABLE_KEYS, *SOURCE_KEYS, "rolled_up_from", *FILE_KEYS, *EXECUTION_KEYS]
    assert list(groupfit.rollup("out").summary) == rollup_keys
