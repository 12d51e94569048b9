"""The pass for heteroskedasticity-robust covariances: the moments of the x, weighted by the rows' squared scores.

A cell's rows are expressed in its own basis (see basis.py), as the vector v = [1, z₀ … zₖ₋₁] of a constant and the x.
The moments Σ ω·v·vᵀ, with ω = (w·e / (1 − h)^leverage_power)², are summed, checked and refined like other sums.
The same pass sums the squared partial leverages (w·x̃²)², for some linear forms x̃ of v. For large fits it only
bounds them, from the fourth powers of v, and leaves them to the refinement where the bound is not negligible.
"""

from collections.abc import Iterator
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
import polars as pl

from groupfit.aggregation.basis import (
    BasisTable,
    build_combination_sql,
    make_coefficient_columns,
    read_coefficient_columns,
)
from groupfit.aggregation.ldl import ProductSums, factorize_sums
from groupfit.aggregation.passes import read_sum_column
from groupfit.aggregation.rows import RowSource
from groupfit.aggregation.sufficient_stats import KeyedStats
from groupfit.linalg.arrays import EPSILON, Array, list_upper_indices
from groupfit.linalg.qr import Factor
from groupfit.runtime.progress import progress
from groupfit.runtime.sql import render_sql, render_sql_file
from groupfit.runtime.streams import Rebatcher, Spool

LEVERAGE_DIVISOR_SQL = {0: "1", 0.5: "sqrt(1 - leverage)", 1: "(1 - leverage)"}  # by power; faster than pow()
FULL_LEVERAGE = 1 - 1e-8  # from here, 1 − h is mostly rounding error
# A pivot below this fraction of its sum of squares has lost digits, as when one treatment arm has all the noise.
MIN_RELATIVE_PIVOT = 1e-6
# For normal x the bound is at most 3·len(v)²/n, so it is rarely too large from this many rows per len(v)².
MIN_ROWS_FOR_BOUND = 100
MIN_FOURTH_POWER_SUM = 1e-280  # exceeds any sum that lost digits to underflow


class RowSums(NamedTuple):
    """The results of the pass for a batch of cells."""

    moments: Factor  # d is NaN where a leverage of 1 makes the moments undefined
    squared_leverages: Array  # by form and cell; negligible ones may be upper bounds


def _read_squared_leverages(sums: pl.DataFrame, form_count: int) -> Array:
    """Return Σ(w·x̃²)² by form and cell."""
    return np.array([read_sum_column(sums, f"h{index}") for index in range(form_count)]).reshape(form_count, len(sums))


class ResidualMomentsPass:
    """Collects cells a batch at a time. Iterating then runs the pass, and yields the sums of each batch."""

    def __init__(self, rows: RowSource, leverage_power: float, negligible_sum: float) -> None:
        self._negligible_sum = negligible_sum  # of a fit's squared partial leverages
        self._bases, self._leverage_power = BasisTable(rows), leverage_power
        # Every leverage matrix is diagonal if each fit is one cell. Using that saves a third of the memory.
        self._has_diagonal_leverage = True
        self._form_count = 0
        self._bounds_leverages = True  # until a batch has a small fit, or one of several cells
        self._z_names = [f"z{j}" for j in range(len(rows.columns.xs))]

    @property
    def has_cells(self) -> bool:
        return self._bases.group_count > 0

    def add_cells(
        self, cells: KeyedStats, residual: Array, leverage: Array | None, forms: Array, are_whole_fits: bool
    ) -> None:
        """Add cells in which a row's residual is e = residual · [v, z of y], and its leverage h = w · vᵀ·leverage·v.

        Each of `forms` gives an x̃ = form · v. Every batch must have the same number of them.
        """
        columns = make_coefficient_columns("residual", list(residual)) | {"n": cells.stats.n}
        self._form_count = len(forms)
        is_large = cells.stats.n.min() >= MIN_ROWS_FOR_BOUND * forms.shape[1] ** 2
        self._bounds_leverages &= bool(len(forms) and are_whole_fits and is_large)
        for index, form in enumerate(forms):
            columns |= make_coefficient_columns(f"form{index}", list(form))
        if leverage is not None:
            diagonal = np.einsum("aac->ac", leverage)
            columns |= make_coefficient_columns("diagonal", list(diagonal))
            for a in range(1, len(leverage)):
                columns |= make_coefficient_columns(f"leverage{a}", list(2 * leverage[a, :a]))
                if (np.square(leverage[a, :a]) > 1e-20 * diagonal[a] * diagonal[:a]).any():
                    self._has_diagonal_leverage = False
        self._bases.add_groups(cells, **columns)

    def __iter__(self) -> Iterator[RowSums]:
        progress.begin_stage("Summing residuals")
        spool: Spool[tuple[RowSums, Array]] = Spool(self._bases.rows.engine.spool_budget_bytes)
        refinement_bases = BasisTable(self._bases.rows)
        for basis, sums in self._sum_moments(self._bases, is_refinement=False):
            moments = self._factorize_moments(sums, None)
            size = len(moments.d)
            squares = np.array([read_sum_column(sums, f"m{a}_{a}") for a in range(size)])
            has_cancellation = (moments.d < MIN_RELATIVE_PIVOT * squares).any(axis=0)
            # A cell with fewer rows has singular moments anyway.
            is_inaccurate = has_cancellation & (read_sum_column(basis, "n") > size + 1)
            if self._bounds_leverages:
                leverages = self._bound_squared_leverages(basis, sums)
                is_inaccurate |= ~(leverages <= self._negligible_sum).all(axis=0)
            else:
                leverages = _read_squared_leverages(sums, self._form_count)
            inaccurate = np.flatnonzero(is_inaccurate)
            spool.append((RowSums(moments, leverages), inaccurate), moments.u.nbytes + leverages.nbytes)
            if len(inaccurate):
                columns: dict[str, Array] = {}
                for b in range(1, size):
                    columns |= make_coefficient_columns(f"moment_u{b}", list(moments.u[:b, b, inaccurate]))
                refinement_bases.add_frame(basis[inaccurate].hstack(pl.DataFrame(columns)))
        batches = self._sum_moments(refinement_bases, is_refinement=True) if refinement_bases.group_count else ()
        refined_sums = Rebatcher((sums for _, sums in batches), pl.concat)
        for ((d, u), leverages), inaccurate in spool:
            if len(inaccurate):
                d, u = d.copy(), u.copy()
                sums = refined_sums.take_exactly(len(inaccurate))
                d[..., inaccurate], u[..., inaccurate] = self._factorize_moments(sums, u[..., inaccurate])
                if self._bounds_leverages:
                    leverages = leverages.copy()
                    leverages[:, inaccurate] = _read_squared_leverages(sums, self._form_count)
            yield RowSums(Factor(d, u), leverages)
        refined_sums.take_at_most(1)  # exhausts the query, which closes it

    @np.errstate(all="ignore")
    def _bound_squared_leverages(self, basis: pl.DataFrame, sums: pl.DataFrame) -> Array:
        """Return (Σₐ |formₐ|·(Σ(w·vₐ²)²)^¼)⁴ by form and cell, which bounds Σ(w·x̃²)² by Minkowski's inequality."""
        size = len(self._z_names) + 1
        norms = (_read_squared_leverages(sums, size) + MIN_FOURTH_POWER_SUM) ** 0.25
        forms = np.array([read_coefficient_columns(basis, f"form{index}", size) for index in range(self._form_count)])
        return np.asarray((np.abs(forms) * norms).sum(axis=1) ** 4)

    def _sum_moments(self, bases: BasisTable, is_refinement: bool) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
        """Return each batch of `bases` with its sums. A refinement first orthogonalizes v under the earlier moments."""
        columns, v, source = bases.rows.columns, ["1", *self._z_names], bases.build_relation_sql()
        terms = v
        if is_refinement:
            terms = ["1", *(f"refined_{z}" for z in self._z_names)]
            for b in range(1, len(v)):
                orthogonalized = v[b] + build_combination_sql(f"moment_u{b}", terms[:b], "-")
                source = render_sql(t"SELECT *, {orthogonalized:sql} AS {terms[b]:sql} FROM ({source:sql})")
        squares = [render_sql(t"{term:sql} * {term:sql}") for term in v]
        quadratic_form = "0" + build_combination_sql("diagonal", squares, "+")
        if not self._has_diagonal_leverage:
            for a in range(1, len(v)):
                cross_terms = build_combination_sql(f"leverage{a}", v[:a], "+")
                quadratic_form += render_sql(t" + {v[a]:sql} * (0{cross_terms:sql})")
        residual_terms = build_combination_sql("residual", [*v, f"z{len(self._z_names)}"], "+")
        # A row with --counts has the leverage of one copy, and the squared score of all its copies.
        weight = "w / copies" if columns.has_counts else "w" if columns.has_weights else "1e0"
        form_indices = range(self._form_count if is_refinement == self._bounds_leverages else 0)
        forms = "".join(
            render_sql(t", CASE WHEN usable THEN 0{build_combination_sql(f'form{i}', v, '+'):sql} END AS net_x{i}")
            for i in form_indices
        )
        row_weight = t"{weight:sql} * sqrt(copies)" if columns.has_counts else t"{weight:sql}"
        row_values = [t"score * {term:sql} AS score{a}" for a, term in enumerate(terms)]
        net_x = [f"net_x{i}" for i in form_indices]
        if self._bounds_leverages and not is_refinement:
            net_x = ["usable::DOUBLE", *self._z_names]
        # The weight of an unusable row may be NaN.
        usable_weight = t"CASE WHEN usable THEN {row_weight} END" if columns.has_weights else row_weight
        row_values += [t"{usable_weight} * {x:sql} * {x:sql} AS partial_leverage{i}" for i, x in enumerate(net_x)]

        def build_sql(aggregates: dict[str, str]) -> str:
            return render_sql_file(
                "residual_moments",
                aggregates=[t"{sql:sql} AS {name:sql}" for name, sql in aggregates.items()],
                row_values=row_values,
                forms=forms,
                weight=row_weight,
                residual=t"(0{residual_terms:sql})",
                divisor=LEVERAGE_DIVISOR_SQL[self._leverage_power],
                leverage=t"{weight:sql} * ({quadratic_form:sql})" if self._leverage_power else "0",
                rows=source,
            )

        indices = combinations_with_replacement(range(len(v)), 2)
        aggregates = {f"m{a}_{b}": render_sql(t"sum(score{a} * score{b})") for a, b in indices}
        aggregates |= {
            f"h{i}": render_sql(t"sum(partial_leverage{i} * partial_leverage{i})") for i in range(len(net_x))
        }
        return bases.query_batches(build_sql, {"max_leverage": "max(leverage)"} | aggregates)

    @np.errstate(all="ignore")
    def _factorize_moments(self, sums: pl.DataFrame, basis: Array | None) -> Factor:
        """Return the factor of the moments in `sums`. A refinement passes the `basis` in which it summed them."""
        x_count, weight = len(self._z_names), read_sum_column(sums, "m0_0")
        moments = Factor.from_diagonal(np.zeros((x_count + 1, len(sums))))
        moments.d[0] = np.where(read_sum_column(sums, "max_leverage") >= FULL_LEVERAGE, np.nan, weight)
        if x_count:
            linear = [read_sum_column(sums, f"m0_{j + 1}") for j in range(x_count)]
            indices = combinations_with_replacement(range(x_count), 2)
            quadratic = {(i, j): read_sum_column(sums, f"m{i + 1}_{j + 1}") for i, j in indices}
            x_basis = None if basis is None else {(i, j): basis[i + 1, j + 1] for i, j in list_upper_indices(x_count)}
            centered = factorize_sums(ProductSums(weight, weight, linear, quadratic, 16 * EPSILON), x_basis)
            moments.d[1:] = centered.factor.d
            moments.u[0, 1:] = centered.means if basis is None else basis[0, 1:] + centered.means
            for (i, j), values in centered.factor.u.items():
                moments.u[i + 1, j + 1] = values
        return moments
