"""What `predict` reports besides its output: the rows that it scored, and the reasons for NULL values."""

from collections import Counter

import numpy as np

from groupfit.config.model import Model
from groupfit.config.spelling import format_options
from groupfit.errors import format_count, format_names
from groupfit.estimation.status import LAST_WITH_ESTIMATES, STATUS_DESCRIPTIONS
from groupfit.formula.r_syntax import parse_log_or_sqrt
from groupfit.linalg.arrays import Array
from groupfit.prediction.scoring import ROW_STATUS_DESCRIPTIONS, STATUSES
from groupfit.prediction.total_sums import list_cluster_terms


class PredictionSummary:
    """Counts the rows by status and, with --sum-by, the totals by what applies to their intervals."""

    def __init__(self, model: Model, is_inverse: bool) -> None:
        self._model, self._is_inverse = model, is_inverse
        self._status_counts = np.zeros(len(STATUSES), int)
        self._total_count: int | None = None
        self._condition_counts: Counter[str] = Counter()

    def count_statuses(self, status: Array) -> None:
        self._status_counts += np.bincount(status, minlength=len(STATUSES))

    def count_totals(self, total_count: int, **conditions: Array) -> None:
        """Add `total_count` totals. Each of `conditions` is a mask of them, named as in `describe_totals`."""
        self._total_count = (self._total_count or 0) + total_count
        self._condition_counts.update({name: int(mask.sum()) for name, mask in conditions.items()})

    def describe_rows(self) -> list[str]:
        """Return a line with the counts, one for each reason that rows were not scored, and one for each logarithm."""
        model, counts = self._model, self._status_counts.tolist()
        rows = format_count(sum(counts), "row") + (" (one per input row and response)" if len(model.y) > 1 else "")
        totals = "" if self._total_count is None else f", in {format_count(self._total_count, 'total')}"
        lines = [f"Scored {sum(counts[: LAST_WITH_ESTIMATES + 1]):,} of {rows}{totals}."]
        descriptions = {status.name: text for status, text in STATUS_DESCRIPTIONS.items()} | ROW_STATUS_DESCRIPTIONS
        for name, count in list(zip(STATUSES, counts, strict=True))[LAST_WITH_ESTIMATES + 1 :]:
            if count:
                lines.append(f"{format_count(count, 'row')} not scored, {name}: {descriptions[name]}")
        column, terms = ("x_estimate", model.numeric_x[:1]) if self._is_inverse else ("predicted", model.responses)
        for term in terms:
            function, argument = parse_log_or_sqrt(term)
            if function == "log":
                lines.append(
                    f"{column} is a logarithm: it and its intervals are in units of {term}, not of {argument}."
                )
        return lines

    def describe_totals(self) -> list[str]:
        """Return one line for each reason for a NULL in the totals, and for each assumption of their intervals."""
        model = self._model
        cluster_terms = format_names([text for texts in list_cluster_terms(model) for text in texts])
        descriptions = {
            "several_effects": "No intervals: the errors of two or more effects are not computed. Keep one effect, and "
            "write the others as C(term).",
            "no_error": "No intervals: a fit has no residual degrees of freedom, or the total rests on fewer than 2 "
            "effective rows or clusters.",
            "no_cluster": f"No prediction interval: rows that share {cluster_terms} are correlated, and some rows lack "
            "that value. Add it to the rows.",
            "no_variance": "No prediction interval: a row's weight is missing or not positive.",
            "row_pass": f"No interval of the mean, and a classical prediction interval: {format_options(se=model.se)} "
            "requires the fitted rows.",
            "several_windows": "No interval of the mean: the rows were predicted by several windows of one group.",
            "at_bound": "Levels whose fitted y were all 0, or all 1, add that value and nothing to the intervals.",
            "no_y": "observed is NULL: a predicted row lacks y.",
            "several_groups": "The intervals assume that the errors of different groups are independent.",
        }
        lines = [
            f"{format_count(count, 'total')}: {text}"
            for name, text in descriptions.items()
            if (count := self._condition_counts[name])
        ]
        if self._total_count and model.has_effect_within_cluster and len(model.effects) == 1:
            lines.append(
                "The intervals assume that the effect explains all correlation within a cluster. For autocorrelated "
                f"rows, fit with {format_options(se='newey-west')}."
            )
        return lines
