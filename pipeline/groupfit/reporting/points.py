"""Sampling of the data rows of some fits, which are read again from the sources and scored as in `predict`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from groupfit.config.aggregation_plan import BUCKET_KEY, HOLDOUT_KEY, TIME_KEY
from groupfit.config.options import ReadOptions, RowKeyOptions
from groupfit.config.validation import parse_options
from groupfit.errors import GroupfitError
from groupfit.estimation.predictor import EvaluatedPoints
from groupfit.execution.manifest import Manifest
from groupfit.expressions.parsed_model import ParsedModel
from groupfit.linalg.arrays import Array
from groupfit.prediction.intervals import BlockScorer
from groupfit.prediction.scoring import ResultScorer, get_row_offsets, get_row_weights, get_variable_values
from groupfit.reporting.axes import ChartAxes
from groupfit.results.result_set import ResultSet
from groupfit.results.schema import ResultSchema
from groupfit.runtime.engine import Engine
from groupfit.runtime.progress import progress
from groupfit.runtime.streams import Rebatcher, map_in_threads
from groupfit.scan.lookups import load_lookups
from groupfit.scan.relation import Scan
from groupfit.scan.replaced_rows import scan_current_rows
from groupfit.sources.discovery.listing import discover_files
from groupfit.sources.files import SourceFile
from groupfit.sources.readers.registry import is_persistent

MAX_POINTS = 200_000
MAX_POINTS_PER_FIT = 500
MAX_SCORED_ROWS = 50_000_000  # (row, window) pairs; above this, only a random fraction of the rows is scored
MAX_PAIRS_PER_BATCH = 1 << 19
POINT_SCHEMA = {
    "fit": pl.Int64(),
    "x": pl.Float64(),
    "y": pl.Float64(),
    "fitted": pl.Float64(),
    "held_out": pl.Boolean(),
}
CANDIDATE_SCHEMA = POINT_SCHEMA | {"influence": pl.Float64(), "random_key": pl.Float64()}


class PointSample(NamedTuple):
    """Sampled points sorted by fit, and each fit's range of x over all its rows: [inf, -inf] if it has none."""

    points: pl.DataFrame
    min_x: Array
    max_x: Array
    error: str = ""  # why the sources could not be read


class SamplingPlan(NamedTuple):
    """The limits that keep a page within MAX_POINTS points and MAX_SCORED_ROWS scored rows."""

    points_per_fit: int
    scored_fraction: float

    @classmethod
    def from_row_counts(cls, schema: ResultSchema, row_counts: Array) -> Self:
        """Return the plan for a page whose fits have `row_counts` rows."""
        limits = range(MAX_POINTS_PER_FIT, 1, -1)
        points_per_fit = next((limit for limit in limits if np.minimum(row_counts, limit).sum() <= MAX_POINTS), 1)
        if not schema.calendar or schema.model.counts:
            return cls(points_per_fit, 1.0)
        return cls(points_per_fit, min(1.0, MAX_SCORED_ROWS / max(row_counts.sum(), 1)))

    def describe_sample(self, point_count: int) -> str:
        """Return the page's notice that it contains `point_count` raw rows."""
        fraction = "" if self.scored_fraction == 1 else f", from a random {self.scored_fraction:.1%} of its rows"
        return (
            f"This page holds raw rows: {point_count:,} points, up to {self.points_per_fit} for each fit{fraction}. "
            "--no-points leaves them out."
        )


def make_empty_sample(fit_count: int, error: str = "") -> PointSample:
    """Return a sample without points for `fit_count` fits."""
    points = pl.DataFrame(schema=POINT_SCHEMA | {"is_influential": pl.Boolean()})
    return PointSample(points, np.full(fit_count, np.inf), np.full(fit_count, -np.inf), error)


def sample_points(
    result_set: ResultSet,
    engine: Engine,
    scorer: ResultScorer,
    fit_indices: Array,
    row_counts: Array,
    plan: SamplingPlan,
) -> PointSample:
    """Sample the rows of the fits at `fit_indices` in `scorer`, each of which has at most `row_counts` rows.

    If the sources can't be read, return an empty sample whose `error` gives the reason.
    """
    schema = result_set.schema
    sampler = _PointSampler(scorer, fit_indices, row_counts, plan)
    progress.begin_stage("Sampling points")
    try:
        read_options = parse_options(ReadOptions, **result_set.metadata.reading | {"time_zone": schema.time_zone})
        files = _find_source_files(result_set)
        parsed_model = ParsedModel.from_model(schema.model, read_options, engine, is_stored=True)
        parsed_model = replace(parsed_model, keeps_empty_text=not result_set.metadata.empty_text_is_missing)
        parsed_model = load_lookups(replace(parsed_model, scaled_terms=schema.scaled_terms), engine)
        row_key = parse_options(RowKeyOptions, **result_set.metadata.row_key or {})
        sample = scan_current_rows(files, replace(parsed_model, row_key=row_key), engine, sampler.sample_scan)
    except (GroupfitError, OSError) as error:
        return make_empty_sample(len(row_counts), f"No points are drawn. {str(error).rstrip('.')}.")
    assert sample is not None
    return sample


def _find_source_files(result_set: ResultSet) -> list[SourceFile]:
    """Return the result's source files. Raise GroupfitError if they are unavailable or have changed."""
    if result_set.source_data is not None:
        return discover_files(result_set.source_data).files
    manifest = Manifest.from_dict(result_set.load_input_record())
    if not manifest or manifest.in_memory_run_ids or not manifest.files:
        raise GroupfitError("The source was data in memory, which is gone")
    if not all(map(is_persistent, manifest.files)):
        raise GroupfitError("The source was a query, which a report doesn't run")
    try:
        current_files = {file.real_path: file for file in discover_files(result_set.metadata.sources).files}
    except GroupfitError, OSError:
        raise GroupfitError("The source files are gone") from None
    if any(file.real_path not in current_files for file in manifest.files):
        raise GroupfitError("Some of the source files are gone")
    if any(
        file.signature not in ("", current_files[file.real_path].signature)
        or file.size != current_files[file.real_path].size
        for file in manifest.files
    ):
        raise GroupfitError("The source files have changed since the fit")
    return [replace(current_files[file.real_path], label=file.label) for file in manifest.files]


class _PointSampler:
    """Samples up to `points_per_fit` rows per fit in one pass: the most influential row, and others at random."""

    def __init__(self, scorer: ResultScorer, fit_indices: Array, row_counts: Array, plan: SamplingPlan) -> None:
        self._scorer, self._fit_indices, self._axes = scorer, fit_indices, ChartAxes(scorer.schema.model)
        self._points_per_fit, self._scored_fraction = plan
        # Bernoulli sampling, oversampled by three standard deviations. With --counts the number of rows is unknown.
        target_count = plan.points_per_fit + 3 * np.sqrt(plan.points_per_fit) + 3
        probabilities = target_count / np.maximum(row_counts * plan.scored_fraction, 1)
        self._probabilities = np.ones(len(row_counts)) if scorer.schema.model.counts else probabilities
        self._matcher = (_WindowMatcher if scorer.schema.calendar else _FitMatcher)(scorer, fit_indices)

    def sample_scan(self, scan: Scan) -> PointSample:
        """Read all rows of `scan` and return the sample."""
        _, min_x, max_x, _ = make_empty_sample(len(self._fit_indices))
        reservoir = pl.DataFrame(schema=CANDIDATE_SCHEMA)
        batch_size = max(1 << 17, min(8 * len(self._scorer.index), 1 << 20))  # each batch hashes the groups' keys again
        batches = enumerate(
            Rebatcher(scan.run_query("FROM source_rows", {}, 1 << 18), pl.concat).iter_batches(batch_size)
        )
        for batch in map_in_threads(
            lambda indexed_batch: self._sample_batch(scan, *indexed_batch), batches, scan.engine.thread_count
        ):
            reservoir = pl.concat([reservoir, batch.points])
            reservoir = self._select_top_points(reservoir) if len(reservoir) > 8 * MAX_POINTS else reservoir
            min_x, max_x = np.minimum(min_x, batch.min_x), np.maximum(max_x, batch.max_x)
        is_influential = pl.col("fit").is_first_distinct() & (pl.col("influence") > -np.inf)
        return PointSample(
            self._select_top_points(reservoir).select(*POINT_SCHEMA, is_influential=is_influential), min_x, max_x
        )

    @np.errstate(all="ignore")
    def _sample_batch(self, scan: Scan, seed: int, rows: pl.DataFrame) -> PointSample:
        """Return the candidates in one batch: the randomly drawn rows, and each fit's most influential row."""
        generator = np.random.default_rng(seed)
        if self._scored_fraction < 1:
            rows = rows.filter(generator.random(len(rows)) < self._scored_fraction)
        _, min_x, max_x, _ = make_empty_sample(len(self._fit_indices))
        max_influence, candidates = np.full(len(self._fit_indices), -1.0), [pl.DataFrame(schema=CANDIDATE_SCHEMA)]
        max_pairs = scan.engine.choose_batch_size(4, MAX_PAIRS_PER_BATCH)
        for response, row_indices, fit in self._matcher.match_rows(rows, max_pairs):
            points = self._score_points(scan, response, rows[row_indices], fit)
            fit, x, influence = (points[name].to_numpy() for name in ("fit", "x", "influence"))
            np.minimum.at(min_x, fit, x)
            np.maximum.at(max_x, fit, x)
            np.maximum.at(max_influence, fit, influence)
            random_key = generator.random(len(fit))
            is_kept = (random_key < self._probabilities[fit]) | (influence >= max_influence[fit])
            candidates.append(points.with_columns(random_key=random_key).filter(is_kept))
        points = pl.concat(candidates)
        return PointSample(self._select_top_points(points) if len(points) > 2 * MAX_POINTS else points, min_x, max_x)

    def _score_points(self, scan: Scan, response: int, rows: pl.DataFrame, fit: Array) -> pl.DataFrame:
        """Return the coordinates and influence of `rows` under their `fit`, omitting rows with non-finite values."""
        axes, model = self._axes, self._axes.model
        weight = get_row_weights(rows)
        values = [get_variable_values(rows, x) for x in [*scan.binding.xs, scan.columns.ys[response]]]
        # In least squares, the offset has already been subtracted from y.
        offset = np.zeros(len(rows)) if model.response_family.link.is_identity else get_row_offsets(rows)
        held_out = rows[HOLDOUT_KEY].fill_null(False).to_numpy() if model.holdout else np.zeros(len(rows), bool)

        def compute_scores(
            block_scorer: BlockScorer, evaluated: EvaluatedPoints, selection: Array | slice
        ) -> dict[str, Array]:
            return axes.compute_scores(block_scorer, evaluated, weight[selection], offset[selection])

        scores = self._scorer.score_rows(rows, self._fit_indices[fit], values[:-1], values[-1], compute_scores)
        x, y, fitted = axes.compute_coordinates(scores, np.add(*values[0]), np.add(*values[-1]), offset)
        influence = scores["cooks_distance"] if axes.has_cooks_distance else np.abs(y - fitted)
        influence = np.where(np.isnan(influence) | held_out, -np.inf, influence)
        is_usable = np.asarray(np.isfinite(np.stack([x, y, weight, *(high for high, _ in values)])).all(axis=0))
        points = {"fit": fit, "x": x, "y": y, "fitted": fitted, "held_out": held_out, "influence": influence}
        return pl.DataFrame(points).filter(is_usable)

    def _select_top_points(self, points: pl.DataFrame) -> pl.DataFrame:
        """Return up to `points_per_fit` points per fit: the most influential, then those with the lowest random key."""
        fit, influence, random_key = (points[name].to_numpy() for name in ("fit", "influence", "random_key"))
        max_influence = np.full(len(self._fit_indices), -np.inf)
        np.maximum.at(max_influence, fit, influence)
        tied_indices = np.flatnonzero(influence == max_influence[fit])
        priority = fit + (1 + random_key) / 3
        priority[tied_indices[np.unique(fit[tied_indices], return_index=True)[1]]] -= 1 / 3
        order = np.argsort(priority)
        rank = np.arange(len(order)) - np.searchsorted(fit[order], fit[order])
        return points[np.asarray(order[rank < self._points_per_fit])]


class _FitMatcher:
    """Matches each row to at most one selected fit per response."""

    def __init__(self, scorer: ResultScorer, fit_indices: Array) -> None:
        self._index, self._selected_index = scorer.index, np.full(len(scorer.index.series_index), -1)
        self._selected_index[fit_indices] = np.arange(len(fit_indices))

    def match_rows(self, rows: pl.DataFrame, max_pairs: int) -> Iterator[tuple[int, Array, Array]]:
        """Yield (response index, up to `max_pairs` row indices, index of each row's fit among the selected fits)."""
        for response, position in enumerate(self._index.find_fits(rows)):
            fit = self._selected_index[position]
            matched = np.flatnonzero((fit >= 0) & (position >= 0))
            for start in range(0, len(matched), max_pairs):
                row = matched[start : start + max_pairs]
                yield response, row, fit[row]


class _WindowMatcher:
    """Matches each row to all the selected windows that contain it.

    A series' windows are sorted by both start and end, so those containing a row are contiguous. Their range is found
    by binary search on two sorted arrays of keys: series index · stride + rank of the window's start, or of its end.
    """

    def __init__(self, scorer: ResultScorer, fit_indices: Array) -> None:
        self._index, self._response_count = scorer.index, len(scorer.schema.model.y)
        self._has_observation_window = scorer.schema.model.has_observation_window
        series = scorer.index.series_index[fit_indices]
        assert scorer.loader.windows
        starts, ends = scorer.loader.windows.first[fit_indices], scorer.loader.windows.end[fit_indices]
        self._distinct_bounds, self._series_stride = [np.unique(starts), np.unique(ends)], len(fit_indices) + 1
        self._start_keys, self._end_keys = (
            series * self._series_stride + np.searchsorted(distinct, bound)
            for distinct, bound in zip(self._distinct_bounds, (starts, ends), strict=True)
        )

    def match_rows(self, rows: pl.DataFrame, max_pairs: int) -> Iterator[tuple[int, Array, Array]]:
        """Yield the same tuples as `_FitMatcher.match_rows`, with a row repeated for each of its windows."""
        group, bucket = self._index.find_groups(rows), rows[BUCKET_KEY].fill_null(0).to_numpy()
        starts_at_time = self._has_observation_window and TIME_KEY in rows.columns
        time = rows[TIME_KEY].to_physical().fill_null(0).to_numpy() if starts_at_time else bucket
        start_rank, end_rank = (
            np.searchsorted(self._distinct_bounds[0], time, "right"),
            np.searchsorted(self._distinct_bounds[1], bucket, "right"),
        )
        for response in range(self._response_count):
            series_offset = (group * self._response_count + response) * self._series_stride
            first_window = np.searchsorted(self._end_keys, series_offset + end_rank)
            window_counts = np.maximum(
                np.searchsorted(self._start_keys, series_offset + start_rank) - first_window, 0
            ) * (group >= 0)
            pair_ends = np.cumsum(window_counts)
            for first_pair in range(0, int(window_counts.sum()), max_pairs):
                pair = np.arange(first_pair, min(first_pair + max_pairs, pair_ends[-1]))
                row = np.searchsorted(pair_ends, pair, "right")
                yield response, row, first_window[row] + pair - (pair_ends[row] - window_counts[row])
