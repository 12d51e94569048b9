import json
import re
from pathlib import Path

import pytest

import groupfit
from oracle import make_regression_data

JOB = """out = "../out"

[defaults]
source = "../a.csv"
x = "x"
confidence = 0.9

[fits.first]
y = "z"

[fits.second]
source = ["../a.csv", "../b*.csv"]
y = "y"
by = ["g"]
"""


@pytest.fixture(autouse=True)
def job_file():
    Path("jobs").mkdir()
    Path("jobs/job.toml").write_text(JOB)
    for seed, name in enumerate(["a.csv", "b.csv"]):
        make_regression_data(seed).write_csv(name)


def test_job_reuses_unchanged_files_and_check_predicts_it():
    def count_planned_files():
        return {
            name: (preview.files_to_read, preview.files_to_reuse)
            for name, preview in groupfit.check("jobs/job.toml").items()
        }

    assert count_planned_files() == {"first": (1, 0), "second": (2, 0)}
    assert not Path("out").exists()
    results = groupfit.run("jobs/job.toml")
    assert results["second"].summary["model"]["confidence"] == 0.9
    assert groupfit.load("out/second").fits.equals(results["second"].fits)
    make_regression_data(2).write_csv("b2.csv")
    assert count_planned_files() == {"first": (0, 1), "second": (1, 2)}
    [(name, result)] = groupfit.run("jobs/job.toml", only="second", full=True).items()
    assert (name, result.summary["files_read"]) == ("second", 3)


def test_failing_fit_keeps_its_previous_result_and_does_not_stop_others(cli):
    groupfit.run("jobs/job.toml")
    previous_fits = groupfit.load("out/first").fits
    make_regression_data(5, rows=10).drop("z").write_csv("a.csv")
    assert 'no column "z"' in cli("check", "jobs/job.toml", code=1).stdout
    process = cli("run", "jobs/job.toml", "--json", code=1)
    fits = json.loads(process.stdout)["fits"]
    assert (fits["first"]["status"], fits["second"]["status"], fits["second"]["rows_used"]) == ("failed", "ok", 310)
    assert all(re.match(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ (INFO|ERROR) ", line) for line in process.stderr.splitlines())
    assert groupfit.load("out/first").fits.equals(previous_fits)
    with pytest.raises(groupfit.JobError, match="1 of 2 fits failed") as error:
        groupfit.run("jobs/job.toml")
    assert (list(error.value.results), list(error.value.errors)) == (["second"], ["first"])


@pytest.mark.parametrize(
    ("old", "new", "expected_pattern"),
    [
        ('by = ["g"]', 'wieghts = "w"', r'line 14, in \[fits.second\]: Unknown key "wieghts". Did you mean "weights"'),
        ('by = ["g"]', "by = [1]", r"line 14, in \[fits.second\]: `by` must be a non-empty string or a list"),
        ('by = ["g"]', "min_n = true", "line 14.*an integer"),
        ('by = ["g"]', 'se = "hc9"', 'line 14.*one of "classical"'),
        ("0.9", '"high"', r"line 6, in \[defaults\]: `confidence` must be a number"),
        ("0.9", "95", "between 0 and 1"),
        ("[defaults]", "[default]", 'line 3: Unknown key "default". Did you mean "defaults"'),
        ('y = "y"', "", r"line 11, in \[fits.second\]: `y` is missing"),
        ("fits.second", 'fits."../up"', "also its directory name"),
        ('out = "../out"', "", "requires out"),
        ('x = "x"', "x = x", "not valid TOML.*line 5"),
    ],
)
def test_invalid_job_is_rejected_before_any_output(old, new, expected_pattern):
    Path("jobs/job.toml").write_text(JOB.replace(old, new))
    with pytest.raises(groupfit.UsageError, match=expected_pattern):
        groupfit.run("jobs/job.toml")
    assert not Path("out").exists()


def test_only_rejects_unknown_fit_name():
    with pytest.raises(groupfit.UsageError, match='Did you mean "second"'):
        groupfit.run("jobs/job.toml", only=["secnd"])


def test_column_given_as_cluster_suggests_cluster_by():
    Path("job.toml").write_text('out = "o"\n[fits.a]\nsource = "a.csv"\ny = "y"\ncluster = "store"')
    with pytest.raises(groupfit.UsageError, match="`cluster_by`"):
        groupfit.check("job.toml")


def test_job_rejects_boolean_interaction_without_margins():
    Path("a.csv").write_text("x,y\n1,1\n2,3\n3,2\n4,7\n")
    Path("job.toml").write_text('out = "out"\n[fits.a]\nsource = "a.csv"\nformula = "y ~ x:I(x > 2)"')
    with pytest.raises(groupfit.JobError) as error:
        groupfit.run("job.toml")
    assert "a coefficient for each value" in str(error.value.errors["a"])
