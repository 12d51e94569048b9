"""Messages spell options as the caller's interface does, and leave the user's text unchanged."""

import ast
import re
import subprocess
import tomllib
from pathlib import Path

import polars as pl
import pytest

import groupfit
from groupfit.config.spelling import current_interface, format_options, translate_options
from groupfit.errors import DataError
from groupfit.runtime.logs import log

ROWS = pl.DataFrame({"x": [1, 2, 3, 4, 5], "y": [0, 0, 2, 3, 7], "g": ["use --by"] * 5})


@pytest.mark.parametrize(
    ("message", "in_python", "in_job"),
    [
        ("--min-n must be at least 0", "`min_n` must be at least 0", "`min_n` must be at least 0"),
        ("Use --se hc1 or --full.", 'Use se="hc1" or full=True.', 'Use se = "hc1" or full = true.'),
        ('Pass --na "NA", or --last-line 5.', 'Pass na="NA", or last_line=5.', 'Pass na = "NA", or last_line = 5.'),
        ("--decimal . or --decimal ,", 'decimal="." or decimal=","', 'decimal = "." or decimal = ","'),
        ("(--time-zone Europe/Berlin)", '(time_zone="Europe/Berlin")', '(time_zone = "Europe/Berlin")'),
        ("Pass --out a .csv file", "Pass `out` a .csv file", "Pass `out` a .csv file"),
        ("--by --x, --y", "`by` `x`, `y`", "`by` `x`, `y`"),
    ],
)
def test_flags_are_translated(message, in_python, in_job):
    for interface, expected in (("cli", message), ("python", in_python), ("job", in_job)):
        with current_interface.set(interface):
            assert translate_options(message) == expected


@pytest.mark.parametrize("text", ['"a --by b"', "'a --full'", '"5" --by5"', "a--by.csv", "--by.csv", "--unknown", "--"])
def test_user_text_is_not_translated(text):
    assert translate_options(f"It can't read {text}: use --full.") == f"It can't read {text}: use full=True."


def test_formatted_options_parse_back_to_their_values():
    values = {"where": "\"a $b\" <> 'é\\'", "na": ["-", "--by"], "full": True, "last_line": 3}
    call = ast.parse(f"fit({format_options(**values)})", mode="eval").body
    assert {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords} == values
    with current_interface.set("job"):
        assert tomllib.loads(f"fit = {{{format_options(**values)}}}")["fit"] == values


@pytest.mark.parametrize("value", ["x", "a b", '"a b" > 0', "\"a $b\" <> 'c' OR `d` = '\\'", "a != 'b'"])
def test_formatted_option_is_one_shell_word(value):
    with current_interface.set("cli"):
        command = f"printf '%s\\n' {format_options(where=value)}"
    assert subprocess.check_output(["sh", "-c", command], text=True, timeout=60).splitlines() == ["--where", value]


def test_python_error_names_parameter_and_value():
    with pytest.raises(groupfit.UsageError, match=r"^`min_n` must be at least 0; got -1\.$"):
        groupfit.fit(ROWS, y="y", min_n=-1)


def test_error_keeps_path_and_columns_that_contain_flags():
    ROWS.rename({"g": "--by"}).write_parquet("sales --by store.parquet")
    with pytest.raises(groupfit.DataError) as error:
        groupfit.fit(Path("sales --by store.parquet"), y="y", by="absent", na="--")
    assert all(text in str(error.value) for text in ("sales --by store.parquet", '"--by"', "`by`"))


def test_job_error_uses_toml_in_python_and_on_the_command_line(cli):
    job = 'out = "out"\n[fits.a]\nsource = "a --by b.parquet"\ny = "y"\n'
    Path("job.toml").write_text(job + 'se = "cluster"')
    expected = 'se = "cluster" requires `cluster_by`'
    with pytest.raises(groupfit.UsageError, match=expected):
        groupfit.check("job.toml")
    assert expected in cli("check", "job.toml", code=2).stderr

    ROWS.write_parquet("a --by b.parquet")
    Path("job.toml").write_text(job + 'where = "absent > 0"')
    with pytest.raises(groupfit.JobError, match=r'a --by b\.parquet.* where = "absent > 0"'):
        groupfit.run("job.toml")


def test_printed_summary_uses_python_spelling():
    result = groupfit.fit(ROWS, x="x", y="ln(y)", by="g", na="-")
    for summary in (repr(result), result._repr_html_().replace("&quot;", '"').replace("&gt;", ">")):
        assert all(text in summary for text in ('na=["-"]', 'family="poisson"', 'where="y > 0"', 'out="DIR"'))
        assert re.findall(r"\w* --\w+", summary) == ["use --by"]


def test_log_message_is_translated_and_escaped(caplog):
    log.warning("%s: %s Or pass --full.", "a --by b\n.csv", DataError("Pass --se hc1."))
    assert caplog.messages == ['a --by b\\n.csv: Pass se="hc1". Or pass full=True.']
