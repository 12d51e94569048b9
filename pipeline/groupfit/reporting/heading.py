"""The heading of a report: its title, its source, the time of the run, and the model in words."""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from groupfit.config.model import Model
from groupfit.errors import format_count
from groupfit.reporting import text
from groupfit.reporting.descriptions import format_formula
from groupfit.reporting.effect_scales import get_log_argument
from groupfit.results.result_set import ResultSet
from groupfit.storage.metadata import RunMetadata

MAX_LISTED_NAMES = 4


def build_heading(result_set: ResultSet) -> dict[str, Any]:
    """Return the `title`, the `provenance`, the `model_description`, and the technical `facts` by label."""
    metadata, model = result_set.metadata, result_set.schema.model
    facts = text.describe_run(result_set) | {"Model": format_formula(model)}
    if model.counts:  # the run's counts are then sums of that column
        facts = {f"Sum of {model.counts}" if label == "Rows" else label: value for label, value in facts.items()}
    lookups = [*(metadata.reading.get("join") or ()), *(entry["lookup"] for entry in metadata.unmatched or ())]
    for path in [*lookups, *(metadata.first_ignored or ())]:
        facts = {label: value.replace(path, shorten_path(path)) for label, value in facts.items()}
    return {
        "title": _format_title(model),
        "provenance": _describe_provenance(metadata, model),
        "model_description": _describe_model(model),
        "facts": facts,
    }


def shorten_path(path: str) -> str:
    """Return the last component of `path`. A glob keeps the directory before its first wildcard."""
    parts = re.split(r"[/\\]", path.rstrip("/\\"))
    wildcard_index = next((index for index, part in enumerate(parts) if re.search(r"[*?]", part)), None)
    return parts[-1] if wildcard_index is None else "/".join(parts[max(wildcard_index - 1, 0) :])


def _join_names(names: Iterable[str]) -> str:
    """Return the distinct `names` as "a, b and c", truncated to MAX_LISTED_NAMES."""
    listed = list(dict.fromkeys(names))
    if len(listed) > MAX_LISTED_NAMES:
        listed[MAX_LISTED_NAMES - 1 :] = [f"{len(listed) - MAX_LISTED_NAMES + 1:,} more"]
    return " and ".join(filter(None, [", ".join(listed[:-1]), *listed[-1:]]))


def _list_predictors(model: Model) -> list[str]:
    """Return the regressors without C() and i(), with an interaction as "x in each a"."""
    return [
        " in each ".join(filter(None, [regressor.numeric, *(category.term for category in regressor.categories)]))
        for regressor in model.regressors
    ]


def _format_title(model: Model) -> str:
    def join_variables(terms: Sequence[str]) -> str:
        return _join_names(get_log_argument(term) or term for term in terms)

    responses, predictors = join_variables(model.y), join_variables(_list_predictors(model))
    verb = "varies" if len(model.y) == 1 else "vary"
    title = f"How {responses} {verb} with {predictors}" if predictors else f"The mean of {responses}"
    if model.backtest:
        title = f"Unexpected changes in {responses}"
    return f"{title}, by {_join_names(model.keys)}" if model.keys else title


def _describe_provenance(metadata: RunMetadata, model: Model) -> str:
    names = ("standard input" if source == "-" else shorten_path(source) for source in metadata.sources)
    size = format_count(metadata.rows_used, "row")
    if model.counts:
        size = f"{metadata.rows_used:,} observations (the sum of {model.counts})"
    if len(model.y) > 1:
        size = f"{size}, over {len(model.y)} responses,"
    sentence = f"From {size} in {_join_names(names) or 'data that was passed in memory'}."
    if metadata.finished_at == "epoch":  # the default, for a run.json without the time
        return sentence
    time = datetime.fromisoformat(metadata.finished_at)
    return f"{sentence} Run on {time.day} {time:%B %Y at %H:%M} UTC."


def _describe_model(model: Model) -> str:
    family, responses, predictors = model.response_family, _join_names(model.y), _join_names(_list_predictors(model))
    method = "linear regression" if family.is_least_squares else f"regression ({family.name}, {family.link.name} link)"
    if model.loss == "huber":
        method = "linear regression (Huber's loss, which downweights outliers)"
    scope = f", fitted separately for each {_join_names(model.keys)}" if model.keys else ""
    window = "all rows so far" if model.window == "all" else f"a window of {model.window}"
    sentences = [
        f"A {method} of {responses} on {predictors or 'a constant'}{scope}.",
        model.absorb and f"Each {_join_names(model.absorb)} has a baseline of its own.",
        model.offset and f"The offset is {model.offset}.",
        model.endogenous
        and f"It uses only the variation in {_join_names(model.endogenous)} that comes from "
        f"{_join_names(model.instrument)}.",
        model.weights and f"Rows are weighted by {model.weights}.",
        model.counts and f"Each row stands for several observations, which {model.counts} counts.",
        model.where and f"It uses only the rows where {model.where}.",
        model.holdout and f"The rows where {model.holdout} are held out, to check its predictions.",
        model.window and f"It is repeated as {model.time} advances, on {window}.",
        model.half_life
        and f"It is repeated as {model.time} advances, and a row's weight halves every {model.half_life}.",
        model.backtest and "Each period is predicted from the window before it.",
    ]
    return " ".join(str(sentence) for sentence in sentences if sentence)
