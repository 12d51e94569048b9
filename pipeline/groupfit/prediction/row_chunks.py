"""Stream the rows of a scan in chunks, with their terms evaluated and their fits looked up."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

import polars as pl

from groupfit.errors import DataError
from groupfit.linalg.arrays import Array
from groupfit.prediction.scoring import ResultScorer
from groupfit.results.schema import PREDICTION_COLUMNS, ResultSchema
from groupfit.runtime.progress import progress
from groupfit.runtime.streams import Rebatcher, map_in_threads
from groupfit.scan.relation import Scan

SCORES_PER_CHUNK = 1 << 16


class RowChunk(NamedTuple):
    """Consecutive rows of a scan."""

    inputs: pl.DataFrame  # the loaded columns
    rows: pl.DataFrame  # their terms
    fits: list[Array]  # by response: the index of each row's fit, or -1


def map_row_chunks[T](scorer: ResultScorer, scan: Scan, function: Callable[[RowChunk], T]) -> Iterator[T]:
    """Return `function` of each chunk, in the order of the rows. There is at least one chunk, even if it is empty."""
    _validate_x_types(scorer.schema, scan)
    progress.begin_stage("Predicting")
    progress.fraction_callback = scan.get_progress
    engine, response_count = scan.engine, len(scan.columns.ys)
    values_per_row = response_count * (len(scan.schema) + len(PREDICTION_COLUMNS))
    max_rows = max(1, engine.memory_bytes // (engine.thread_count * values_per_row * 8 * 20))
    # Small chunks are the fastest to score, provided that they amortize the loading of their fits.
    chunk_size = min(max_rows, max(scorer.loader.efficient_row_count, SCORES_PER_CHUNK // response_count, 1))
    batch_size = min(max_rows, max(4 * chunk_size, len(scorer.index)))
    batches = Rebatcher(scan.iter_shifted_frames(), pl.concat).iter_batches(batch_size)
    batches = chain([next(batches, pl.DataFrame(schema=scan.frame_schema))], batches)

    def prepare_chunks(inputs: pl.DataFrame) -> list[RowChunk]:
        """Evaluate the terms of a batch, find its fits, and split it into chunks."""
        rows = scan.evaluate_terms(inputs)
        fits = scorer.index.find_fits(rows)
        chunks = (slice(start, start + chunk_size) for start in range(0, len(rows) or 1, chunk_size))
        return [RowChunk(inputs[chunk], rows[chunk], [fit[chunk] for fit in fits]) for chunk in chunks]

    chunks = chain.from_iterable(map_in_threads(prepare_chunks, batches, engine.thread_count))
    return map_in_threads(function, chunks, engine.thread_count)


def _validate_x_types(schema: ResultSchema, scan: Scan) -> None:
    """Raise a DataError if an x is a date in `scan` but was a number in the fit, or the reverse."""
    fitted_types = dict(zip(schema.model.numeric_x, schema.x_types, strict=True))
    for name, is_time in zip(scan.parsed_model.model.numeric_x, scan.binding.x_is_time, strict=True):
        if is_time != (fitted_types[name] == "time") and has_x(scan):
            actual, expected = ("a date", "a number") if is_time else ("a number", "a date")
            raise DataError(f'"{name}" is {actual} here, but was {expected} when the model was fitted.')


def has_x(scan: Scan) -> bool:
    return all(scan.parsed_model.resolve_term(term, scan.schema) for term in scan.parsed_model.numeric_x)


def has_option(scan: Scan, option: str) -> bool:
    """Return whether the rows have the columns of any term of `option`."""
    return any(scan.parsed_model.resolve_term(term, scan.schema) for term in scan.parsed_model.get_option_terms(option))
