"""The docs' examples run, and their reference names everything that the code declares."""

import re
import shlex
import shutil
from pathlib import Path

import duckdb
import pytest
from typer.main import get_command
from typer.testing import CliRunner

import groupfit
from groupfit.cli.commands import app
from groupfit.config.conflicts import CONFLICTS
from groupfit.estimation.status import Status
from groupfit.results import schema

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture(autouse=True)
def checkout(working_directory):
    for directory in ("data", "configs"):
        shutil.copytree(ROOT / directory, directory)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8").lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_resolve(page):
    text = page.read_text(encoding="utf-8")
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "sh":
            for _, *arguments in filter(None, (shlex.split(line, comments=True) for line in code.splitlines())):
                invocation = CliRunner().invoke(app, arguments, catch_exceptions=False)
                assert invocation.exit_code == 0, invocation.output
        elif language == "output":
            assert invocation.stdout == code
        elif language == "python":
            exec(code, {})
        elif language == "sql":
            with duckdb.connect() as connection:
                for statement in connection.extract_statements(code):
                    rows = connection.sql(statement.query)
                    assert statement.type != duckdb.StatementType.SELECT or rows.fetchall()
        elif language == "toml":
            Path("configs/example.toml").write_text(code)
            assert groupfit.run("configs/example.toml")
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / target if target else page
        assert path.exists()
        assert not anchor or anchor in list_anchors(path)


@pytest.mark.parametrize("job", sorted(path.name for path in ROOT.glob("configs/*.toml")))
def test_sample_jobs_run(job):
    row_count = 60 if job == "feeds.toml" else 1704
    assert all(result.summary["rows_used"] == row_count for result in groupfit.run(f"configs/{job}").values())


def test_everything_declared_is_documented():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    commands = get_command(app).commands
    result = groupfit.fit("data/gapminder.csv", x="year", y="lifeExp", weights="pop", time="year", window=9, out="out")
    names = [
        *(flag for command in commands.values() for option in command.params for flag in option.opts if flag[0] == "-"),
        *schema.FITS_COLUMNS,
        *schema.TERMS_COLUMNS,
        *schema.EFFECTS_COLUMNS,
        *schema.TESTS_COLUMNS,
        *schema.RATIO_COLUMNS,
        *schema.COVARIANCE_COLUMNS,
        *schema.TOTAL_COLUMNS,
        *schema.PREDICTION_COLUMNS,
        *schema.INVERSE_PREDICTION_COLUMNS,
        *result.fits.columns,
        *result.stats.columns,
        *result.summary,
        *(status.name for status in Status),
    ]
    assert [name for name in names if f"`{name}`" not in text] == []
    assert [name for name in commands if f"`groupfit {name} " not in text or f"`groupfit.{name}(" not in text] == []


def test_reference_lists_every_option_conflict():
    rows = [
        f"| `{option}` | {', '.join(f'`{other}`' for other in others)} | {why} |" for option, others, why in CONFLICTS
    ]
    assert "\n".join(rows) in (ROOT / "docs/reference.md").read_text(encoding="utf-8")


def test_recipes_recover_simulated_parameters():
    test_examples_run_and_links_resolve(ROOT / "docs/recipes.md")

    def query_column(result, sql):
        return groupfit.query(f"out/{result}", sql).to_series().to_list()

    elasticities = query_column("elasticity", "SELECT estimate FROM terms WHERE term = 'ln(price)'")
    assert elasticities == pytest.approx([-0.5, -1, -1.5, -2, -2.5, -3], abs=0.25)
    winners = query_column("experiments", "SELECT experiment % 10 = 0 FROM adjusted WHERE q < 0.05")
    assert sum(winners) > 190 and sum(winners) > 0.9 * len(winners)
    assert query_column("layout", "SELECT avg(estimate) FROM terms WHERE term NOT LIKE '%-%'") == [
        pytest.approx(0.5, abs=0.1)
    ]
    assert query_column("cross", "SELECT estimate FROM terms") == pytest.approx([-2, 0.5] * 3, abs=0.1)
    regions = "SELECT observed BETWEEN prediction_low AND prediction_high FROM 'out/forecast.csv'"
    assert query_column("demand_model", regions) == [True] * 4
    assert query_column("weather", "SELECT meter FROM 'savings.csv' WHERE low > 500 ORDER BY 1") == [*range(0, 20, 2)]
    latest = "window_end = (SELECT max(window_end) FROM fits)"
    assert query_column("baseline", f"SELECT station FROM alarms WHERE {latest} AND q < 0.05") == [17]
