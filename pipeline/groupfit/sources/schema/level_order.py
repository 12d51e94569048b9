"""The declared order of a category's levels: recorded as a trait of each file, and merged across files."""

import heapq
import json
import math
from collections.abc import Collection
from graphlib import CycleError, TopologicalSorter
from itertools import chain, pairwise

import polars as pl

from groupfit.sources.columns import ColumnUse, Schema
from groupfit.sources.schema.column_traits import ColumnTraits

ORDER_TRAIT_PREFIX = "levels "  # followed by the labels as a JSON list
MAX_RECORDED_SORTED_LEVELS = 1000

type LevelOrder = tuple[str, ...]


def make_level_order_trait(levels: pl.Series) -> str | None:
    """Return the trait that records one file's order of `levels`, or None if there is nothing to record."""
    if not (levels.dtype.is_numeric() or levels.dtype in (pl.String, pl.Boolean, pl.Date, pl.Datetime)):
        return None
    levels = levels.drop_nulls()
    # Sorted order is the default, and thousands of ids per file would inflate the manifest.
    if levels.is_empty() or (len(levels) > MAX_RECORDED_SORTED_LEVELS and levels.is_sorted()):
        return None
    return ORDER_TRAIT_PREFIX + json.dumps(levels.cast(pl.String).to_list())


def merge_level_orders(traits: ColumnTraits, types: Schema) -> dict[ColumnUse, LevelOrder]:
    """Return one merged level order for each use whose files declare any."""
    orders_by_use: dict[ColumnUse, set[LevelOrder]] = {}
    for use, trait in traits:
        if trait.startswith(ORDER_TRAIT_PREFIX):
            labels = pl.Series(json.loads(trait.removeprefix(ORDER_TRAIT_PREFIX)))
            if use in types and types[use].is_numeric():  # promotion to float turns the label 1 into 1.0
                labels = labels.cast(types[use], strict=False).cast(pl.String).fill_null(labels)
            orders_by_use.setdefault(use, set()).add(tuple(labels))
    return {use: _sort_topologically(orders) for use, orders in orders_by_use.items()}


def _sort_topologically(orders: Collection[LevelOrder]) -> LevelOrder:
    """Return an order that is consistent with all `orders`, and independent of the order of the files.

    Levels that no file orders are sorted. If the orders contradict each other, the longest takes precedence.
    """
    if len(orders) == 1:
        return next(iter(orders))
    sorter = TopologicalSorter[str](dict.fromkeys(chain(*orders), ()))
    for earlier, later in {pair for order in orders for pair in pairwise(order)}:
        sorter.add(later, earlier)
    try:
        sorter.prepare()
    except CycleError:
        return tuple(dict.fromkeys(chain(*sorted(orders, key=lambda order: (-len(order), order)))))
    merged: list[str] = []
    ready_heap: list[tuple[float, str]] = []
    while sorter.is_active():
        for label in sorter.get_ready():
            heapq.heappush(ready_heap, (_get_numeric_sort_key(label), label))
        merged.append(heapq.heappop(ready_heap)[1])
        sorter.done(merged[-1])
    return tuple(merged)


def _get_numeric_sort_key(label: str) -> float:
    """Return the primary sort key of `label`, which puts 2 before 10, and numbers before words."""
    return float(label) if label.removeprefix("-").replace(".", "", 1).isdecimal() else math.inf
