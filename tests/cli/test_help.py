import re

import pytest
from typer.main import get_group
from typer.testing import CliRunner

from groupfit.cli.commands import app

ARGUMENTS = {
    "fit": "SOURCE...",
    "run": "JOB.toml",
    "check": "JOB.toml",
    "query": "DIR SQL",
    "rollup": "DIR...",
    "predict": "DIR SOURCE...",
    "report": "DIR",
}


def run_command(*arguments):
    return CliRunner().invoke(app, arguments, prog_name="groupfit")


@pytest.mark.parametrize("command", get_group(app).commands)
def test_help_and_usage_errors_show_metavars_without_python_types(command):
    usage = f"Usage: groupfit {command} [OPTIONS] {ARGUMENTS[command]}\n"
    help_text, error_text = run_command(command, "--help").stdout, run_command(command).stderr
    assert help_text.startswith(usage)
    assert error_text.startswith(usage)
    assert f"Missing argument '{ARGUMENTS[command].split()[0]}'" in error_text
    assert not re.findall(r"<\S+>|\{\S+\}", help_text)
    for metavar in ARGUMENTS[command].split():
        assert re.search(rf"^  {re.escape(metavar)}  +\w", help_text, re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["fit", "a.csv", "--threads", "1.5"], "'--threads': '1.5' is not an integer."),
        (["fit", "a.csv", "--confidence", "95%"], "'--confidence': '95%' is not a number."),
        (
            ["query", "out", "FROM fits", "--format", "xml"],
            "'--format': 'xml' is not one of table, csv, json, markdown.",
        ),
    ],
)
def test_invalid_value_error_names_the_option_and_the_value(arguments, expected):
    result = run_command(*arguments)
    assert (result.exit_code, result.stderr.splitlines()[-1]) == (2, f"Error: Invalid value for {expected}")
