"""A cache that parses a text source once for all the fits of a job that read it."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import polars as pl

from groupfit.config.options import FitOptions, ReadOptions
from groupfit.errors import GroupfitError
from groupfit.expressions.parsed_model import ParsedModel
from groupfit.runtime.engine import Engine
from groupfit.runtime.streams import Spool
from groupfit.scan.batches import scan_files
from groupfit.scan.formula_columns import resolve_formula
from groupfit.scan.relation import Scan
from groupfit.sources.columns import ColumnUse, Schema
from groupfit.sources.files import SourceFile


class _CachedRows(NamedTuple):
    """The parsed rows of some files."""

    schema: Schema
    time_zone: str
    frames: Spool[pl.DataFrame]
    non_null_uses: frozenset[ColumnUse]


class SharedScanCache:
    """The columns of several fits, parsed on first use. A fit with an incompatible schema reads the files itself."""

    def __init__(self, fits: list[FitOptions]) -> None:
        self._fits = fits
        self._rows_by_files: dict[tuple[SourceFile, ...], _CachedRows | None] = {}

    def attach_frames(self, scan: Scan) -> Scan:
        """Return `scan` reading from the cache if that is faster and gives the same values, else unchanged."""
        if scan.has_cheap_projection or not _is_shareable(scan):
            return scan
        files = tuple(file for group in scan.file_groups for file in group.reader.files)
        if files not in self._rows_by_files:
            self._rows_by_files[files] = None
            with suppress(GroupfitError, OSError):  # the fit that causes the error raises it in its own scan
                entry_count = sum(rows is not None for rows in self._rows_by_files.values())
                spool_rows = partial(_spool_rows, budget_bytes=scan.engine.spool_budget_bytes >> entry_count)
                union_model = self._build_union_model(list(files), scan.engine)
                self._rows_by_files[files] = scan_files(list(files), union_model, scan.engine, spool_rows)
        rows = self._rows_by_files[files]
        if rows and rows.time_zone == scan.unified_schema.time_zone and scan.schema.items() <= rows.schema.items():
            return replace(scan, shared_frames=rows.frames, non_null_uses=rows.non_null_uses)
        return scan

    def _build_union_model(self, files: list[SourceFile], engine: Engine) -> ParsedModel:
        """Return a model with the terms of all fits. Each is optional, so one fit's error doesn't stop the others."""
        models = []
        for fit in self._fits:
            with suppress(GroupfitError):
                fit = resolve_formula(fit, files, engine)
            models.append(ParsedModel.from_model(fit.model, fit.extract_options(ReadOptions), engine))
        terms = {term: parsed for model in models for term, parsed in model.terms.items()}
        base_model = max(models, key=lambda model: model.by_file)
        return replace(base_model, terms=terms, optional_options=tuple({term.option for term in terms}))


def _is_shareable(scan: Scan) -> bool:
    """Return whether each column parses independently of the others, unlike 1.234 next to a decimal comma."""
    return all(group.has_independent_formats for group in scan.file_groups)


def _spool_rows(scan: Scan, budget_bytes: int) -> _CachedRows | None:
    """Parse and spool the rows of `scan`, with up to `budget_bytes` in memory. Return None if it is not shareable."""
    if not _is_shareable(scan):
        return None
    frames: Spool[pl.DataFrame] = Spool(budget_bytes)
    non_null_uses = frozenset(scan.schema)
    for frame in scan.iter_frames():
        frames.append(frame.rechunk(), int(frame.estimated_size()))
        non_null_uses = frozenset(use for use in non_null_uses if not frame[use.name].has_nulls())
    return _CachedRows(scan.schema, scan.unified_schema.time_zone, frames, non_null_uses)


def create_shared_caches(fits: Iterable[FitOptions]) -> dict[int, SharedScanCache]:
    """Return a cache for each fit that has the same source and read options as another, by the id() of the fit."""
    fits_by_source: dict[str, list[FitOptions]] = {}
    for fit in fits:
        if not (fit.cluster or fit.join or fit.unique):
            fits_by_source.setdefault(repr((fit.source, fit.get_values(ReadOptions))), []).append(fit)
    caches = [(SharedScanCache(group), group) for group in fits_by_source.values() if len(group) > 1]
    return {id(fit): cache for cache, group in caches for fit in group}
