import json
from functools import partial
from pathlib import Path

import pytest

import groupfit
from oracle import make_regression_data, write_data_file

MODEL = {"x": "x", "y": "y", "by": "g"}


def write_file(index, data):
    write_data_file(data, f"d/{index}.csv")


@pytest.mark.slow
def test_a_rule_that_fails_publishes_nothing(cli):
    rule = "SELECT coalesce(min(rows_used) FILTER (age = 0) > 0.9 * min(rows_used) FILTER (age = 1), true) FROM runs"
    command = ["fit", "d", "--x", "x", "--y", "y", "--by", "g", "--out", "out", "--keep-runs", 1, "--require", rule]
    for index in range(2):
        write_file(index, make_regression_data(index))
        process = cli(*command)
    assert "+1 file, +300 rows" in process.stdout
    before = {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}
    Path("d/0.csv").rename("aside")
    assert rule in cli(*command, code=1).stderr
    assert {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()} == before
    with pytest.raises(groupfit.DataError, match="gave false.*gave NULL.*gave more than one row"):
        groupfit.fit(
            "d",
            require=["SELECT min(n) > 99 FROM fits", "SELECT max(change) > 0 FROM changes", "SELECT true FROM pooled"],
            **MODEL,
        )


@pytest.mark.parametrize("model", ['x = "x"', 'formula = "y ~ x + C(k) | g"', 'x = "x"\ntime = "g"\nwindow = 2'])
@pytest.mark.parametrize(
    ("rule", "pattern"),
    [
        ("SELECT bool_and(t_p(t, 3) < q) AND max(k) > 0 FROM adjusted", None),
        ("SELECT min(slop) > 0 FROM fits", "slop"),
        ("SELECT count(*) FROM changes", "true or false"),
        ("COPY fits TO 'x.csv'", "one query"),
    ],
)
def test_check_validates_rules(model, rule, pattern):
    make_regression_data(0).with_columns(k=1).write_csv("a.csv")
    y = 'y = "y"' * ("formula" not in model)
    Path("job.toml").write_text(
        f'out = "o"\n[fits.a]\nsource = "a.csv"\nby = "k"\n{y}\n{model}\nrequire = {json.dumps(rule)}'
    )
    if pattern:
        with pytest.raises(groupfit.JobError, match=pattern):
            groupfit.check("job.toml")
    else:
        assert groupfit.check("job.toml")
    assert sorted(path.name for path in Path().iterdir()) == ["a.csv", "job.toml"]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("SELECT sum(n) > 300, sum(n) AS total, NULL AS a FROM fits", "gave false, with total = 300, a = NULL."),
        ("SELECT NULL::BOOL, 'a' || chr(10) || ' --by x' AS s", 'gave NULL, with s = "a\\n --by x".'),
        ("SELECT false, finished_at FROM runs", "gave false, with finished_at = 20"),
        ("SELECT false, repeat('a', 999) AS s", 'a…". Nothing'),
        ("SELECT sum(n) > 300 FROM fits", "gave false, with sum(n) = 300."),
        (
            "SELECT coalesce(groups BETWEEN 6 AND 9 OR NOT rows_used > files, true) FROM runs",
            "gave false, with groups = 5, rows_used = 300, files = 0.",
        ),
        ("SELECT DISTINCT slope < 0 FROM fits", "gave false. Nothing"),
        ("SELECT bool_and(slope < 0) FROM fits", "gave false. Nothing"),
        ("SELECT 1 > 2 UNION SELECT false", "gave false. Nothing"),
        ("SELECT true, n FROM fits WHERE n < 0", "gave no row."),
    ],
)
def test_failed_rule_prints_the_observed_values(rule, expected):
    with pytest.raises(groupfit.DataError) as raised:
        groupfit.fit(make_regression_data(0), require=[rule, "SELECT true, 7 AS unreported"], **MODEL)
    assert expected in str(raised.value)
    assert "unreported" not in str(raised.value)
    assert str(raised.value).endswith("give skip_rules=True.")


def test_skip_rules_publishes_and_is_recorded_by_fit_run_and_rollup():
    write_file(0, make_regression_data(0))
    rules = ["SELECT false"]
    Path("job.toml").write_text(f'out = "job"\n[fits.a]\nsource = "d"\nx = "x"\ny = "y"\nrequire = {rules}')
    for directory, publish in {
        "out": partial(groupfit.fit, "d", out="out", require=rules, **MODEL),
        "job/a": partial(groupfit.run, "job.toml"),
        "total": partial(groupfit.rollup, "out", out="total", require=rules),
    }.items():
        publish(skip_rules=True)
        assert json.loads(Path(directory, "run.json").read_text())["skipped_rules"] == rules
        with pytest.raises(groupfit.GroupfitError, match="gave false"):
            publish()
    assert "skipped_rules" not in groupfit.fit("d", out="out", require="SELECT true", **MODEL).summary


def test_run_published_with_skip_rules_is_the_baseline_of_its_reruns():
    rule = "SELECT max(files) FILTER (age = 0) = max(files) FROM runs WHERE age <= 1"
    publish = partial(groupfit.fit, "d", out="out", require=rule, **MODEL)
    for index in range(3):
        write_file(index, make_regression_data(index))
    publish()
    Path("d/0.csv").unlink()
    with pytest.raises(groupfit.DataError, match="= 2, max.files. = 3"):
        publish()
    publish(skip_rules=True)
    for _ in range(2):
        assert publish().summary["skipped_rules"] == [rule]
    write_file(3, make_regression_data(3))
    assert "skipped_rules" not in publish().summary
    Path("d/1.csv").unlink()
    with pytest.raises(groupfit.DataError, match="gave false"):
        publish()
