"""Build the select list of `source_rows`: keys, variables and weights, with the checks of their values."""

import polars as pl

from groupfit.aggregation.rows import Variable
from groupfit.aggregation.sufficient_stats import COUNT_OVERFLOW_MESSAGE, MAX_ROW_COUNT, make_key_names
from groupfit.config.aggregation_plan import DECAY_KEY, HOLDOUT_KEY, OFFSET_KEY, CellKey
from groupfit.errors import format_names
from groupfit.expressions.conversions import (
    FLOAT_TYPES,
    SplitValue,
    TypedTerm,
    get_time_type,
    render_bucket_index,
    render_condition,
    render_double,
    render_key,
    render_value_check,
    split_value,
)
from groupfit.expressions.parsed_model import OptionTerm, ParsedModel
from groupfit.expressions.rewriter import WIDENED_SUFFIX
from groupfit.runtime.sql import render_sql
from groupfit.sources.columns import FILE_LABEL_USE, Schema


class RowBuilder:
    """Collects the SQL of each column in `columns`, by name. A column may refer to those added before it."""

    def __init__(
        self, parsed_model: ParsedModel, schema: Schema, time_zone: str, typed_terms: dict[OptionTerm, TypedTerm]
    ) -> None:
        self._parsed_model, self._model, self._schema = parsed_model, parsed_model.model, schema
        self._time_zone, self._typed_terms = time_zone, typed_terms
        self.columns: dict[str, str] = {}

    def add_group_keys(self) -> list[str]:
        """Add the keys of --by-file and --by, and return their names."""
        keys = [render_key(self._typed_terms[term]) for term in self._parsed_model.get_option_terms("by")]
        if self._model.by_file:
            keys.insert(0, render_sql(t"{FILE_LABEL_USE.name:identifier}"))
        names = make_key_names(len(keys))
        self.columns |= dict(zip(names, keys, strict=True))
        return names

    def add_extra_keys(self) -> dict[OptionTerm, str]:
        """Add the parsed model's extra keys, and return their names."""
        names = {term: f"extra_key{index}" for index, term in enumerate(self._parsed_model.extra_keys)}
        self.columns |= {name: render_key(self._typed_terms[term]) for term, name in names.items()}
        return names

    def add_cell_key(self, key: CellKey) -> str:
        """Add one cell key, and return its name."""
        if key.value_kind == "number":
            if key.option in ("x", "holdout"):
                term = self._parsed_model.numeric_x[self._model.numeric_x.index(key.term)]
                number = self._split_term(term).double_sql
                if key.option == "holdout":  # fitted rows share one value, and so still share their cells
                    is_keyed = t"{HOLDOUT_KEY:sql} AND isfinite({number:sql})"
                    number = render_sql(t"CASE WHEN {is_keyed} THEN {number:sql} ELSE 0e0 END")
            elif key.option == "y":
                term = self._parsed_model.get_option_terms("y")[self._model.responses.index(key.term)]
                number = self._subtract_offset(self._split_term(term)).double_sql
            else:
                number = self._render_option(key.option)
            self.columns[key.name] = render_sql(t"CASE WHEN isfinite({number:sql}) THEN {number:sql} + 0 END")
            return key.name
        value = self._typed_terms[self._parsed_model.get_cell_key_term(key)]
        if key.value_kind == "bucket":
            calendar = self._model.build_calendar(get_time_type(value))
            grid = calendar.decay_grid if key.name == DECAY_KEY else None
            sql = render_bucket_index(value, grid or calendar.grid, self._time_zone)
        elif key.value_kind == "condition":
            sql = render_condition(value)
        elif key.value_kind == "time" and value.sql_type.id == "varchar":
            raise value.make_type_error("a date or a number")
        else:
            sql = render_key(value)
        self.columns[key.name] = sql
        return key.name

    def add_weights_and_offset(self) -> None:
        """Add `copies` (the value of --counts), `w` (--counts times --weights) and the offset of a linear model."""
        model, factors = self._model, []
        if model.counts:
            count, prefix = self._render_option("counts"), f'--counts "{model.counts}" has the value '
            suffix = ", but must be a whole number, 0 or more. For precision weights, give --weights"
            checked = render_value_check(count, t"{count:sql} < 0 OR {count:sql} <> floor({count:sql})", prefix, suffix)
            suffix = f", but {COUNT_OVERFLOW_MESSAGE}"
            checked = render_value_check(checked, t"{count:sql} >= {MAX_ROW_COUNT}e0", prefix, suffix)
            self.columns["copies"] = render_sql(t"TRY_CAST({checked:sql} AS BIGINT)")
            factors.append(count)
        if model.weights:
            weight, prefix = self._render_option("weights"), f'--weights "{model.weights}" has a negative value, '
            if self._parsed_model.is_prediction:  # a negative weight only costs the row its interval
                factors.append(render_sql(t"CASE WHEN {weight:sql} >= 0 THEN {weight:sql} END"))
            else:
                factors.append(
                    render_value_check(weight, t"{weight:sql} < 0", prefix, ". Exclude such rows with --where")
                )
        if factors:
            self.columns["w"] = " * ".join(factors)
        if model.offset and model.response_family.link.is_identity:
            self.columns[OFFSET_KEY] = self._render_option("offset")

    def add_x(self, name: str, term: OptionTerm) -> Variable:
        """Add a numeric regressor."""
        return self._add_variable(name, self._split_term(term), self._typed_terms[term].sql_type.id not in FLOAT_TYPES)

    def add_y(self, name: str, term: OptionTerm) -> Variable:
        """Add a response, less the offset of a linear model. It is NULL where a required cell key is."""
        model, value = self._model, self._split_term(term)
        is_whole = self._typed_terms[term].sql_type.id not in FLOAT_TYPES
        family = model.response_family
        if check := family.response_check:
            suffix = f", but --family {family.name} requires {check.requirement}"
            y = value.double_sql
            checked = render_value_check(y, check.build_invalid_sql(y), f"{term} has the value ", suffix)
            value, is_whole = SplitValue(checked), False
        if model.response_levels:
            value = value._replace(high=self._add_response_level_check(term, value.high))
        value, is_whole = self._subtract_offset(value), is_whole and not model.offset
        required_keys = [key for key in model.cell_keys if key.option not in self._parsed_model.optional_options]
        has_cell_keys = list(map(self._render_key_presence, required_keys))
        high = value.high
        if has_cell_keys:
            high = render_sql(t"CASE WHEN {' AND '.join(has_cell_keys):sql} THEN {high:sql} END")
        # Rows scored by a stored model are not checked.
        if model.offset and not family.link.is_identity and self._parsed_model.scaled_terms is None:
            high = self._add_exposure_check(term, high)
        variable = self._add_variable(name, value._replace(high=high), is_whole)
        expression = self._parsed_model.resolve_term(term, self._schema)
        if not (expression and expression.undefined_sql):
            return variable
        self.columns[f"{name}_undefined"] = " AND ".join([expression.undefined_sql, *has_cell_keys])
        return variable._replace(undefined_column=f"{name}_undefined")

    def _subtract_offset(self, y: SplitValue) -> SplitValue:
        """Return `y`, less the offset if the model is linear and has one."""
        if not (self._model.offset and self._model.response_family.link.is_identity):
            return y
        return SplitValue(render_sql(t"({y.double_sql:sql} - {self._render_option('offset'):sql})"))

    def _render_key_presence(self, key: CellKey) -> str:
        """Return a SQL condition: the row has the cell key, or it is a control of i(a, x), whose x is 0."""
        if key.option == "y":  # a response doesn't need the others
            return "true"
        is_present = t"{key.name:sql} IS NOT NULL"
        if key.value_kind != "level" or not (multipliers := self._model.optional_levels.get(key.term)):
            return render_sql(is_present)
        values = [self._split_term(term) for term in self._parsed_model.numeric_x if term.text in multipliers]
        is_control = " AND ".join(render_sql(t"{value.double_sql:sql} = 0") for value in values)
        return render_sql(t"({is_present} OR ({is_control:sql}))")

    def _add_response_level_check(self, term: OptionTerm, sql: str) -> str:
        """Wrap `sql` to fail on a third level of a categorical y, which would count as a failure."""
        expression = self._parsed_model.resolve_term(term, self._schema)
        assert expression
        [use], levels = expression.uses, self._model.response_levels
        prefix = f'--family binomial requires two levels in "{use.column}"; got {format_names(levels)} and "'
        suffix = (
            f"\". If that is missing, give --na. Otherwise name the success, as in I({use.column} == '{levels[1]}')"
        )
        name = expression.shifted_uses[0].use.name if expression.shifted_uses else use.name
        failure = t"error({prefix} || {name:identifier}::VARCHAR || {suffix})"
        return render_sql(t"CASE WHEN {name:identifier} NOT IN ({levels}) THEN {failure} ELSE {sql:sql} END")

    def _add_exposure_check(self, term: OptionTerm, sql: str) -> str:
        """Wrap `sql` to fail on a row with y > 0 and an offset of ln(0), whose likelihood is 0 for any coefficients."""
        [offset_term] = self._parsed_model.get_option_terms("offset")
        y, offset = self._split_term(term).double_sql, self._render_option("offset")
        expression = self._parsed_model.resolve_term(offset_term, self._schema)
        is_undefined = expression.undefined_sql if expression and expression.undefined_sql else "false"
        conditions = [
            t"{y:sql} > 0",
            t"({offset:sql} = '-inf'::DOUBLE OR ({is_undefined:sql} AND {offset:sql} IS NULL))",
            *(t"{self._render_key_presence(key):sql}" for key in self._model.cell_keys if key.option != "offset"),
            # DuckDB can't refer to the alias `w`, whose expression calls error().
            *(t"{self._render_option(name):sql} > 0" for name in ("counts", "weights") if getattr(self._model, name)),
        ]
        suffix = (
            f" in a row whose exposure is not positive, so {offset_term} is undefined there. "
            "Correct the exposure, or exclude such rows with --where"
        )
        failure = render_value_check(y, "true", f"{term} has the value ", suffix)
        is_invalid = " AND ".join(map(render_sql, conditions))
        return render_sql(t"CASE WHEN {is_invalid:sql} THEN {failure:sql} ELSE {sql:sql} END")

    def _add_na_check(self, term: OptionTerm, sql: str) -> str:
        """Wrap `sql` to fail where the text "NA" gives another value than NULL would.

        R writes a missing value as NA, which answer = 'yes' would count as a no.
        """
        expression = self._parsed_model.resolve_term(term, self._schema)
        if expression is None or "'NA'" in term.text or self._parsed_model.is_prediction:
            return sql
        columns = {use: use.column for use in expression.uses}
        columns |= {shifted.use: shifted.source.column for shifted in expression.shifted_uses if shifted.source}
        for use, column in (item for item in columns.items() if self._schema[item[0]] == pl.String):
            example = render_sql(t"{column:identifier} NOT IN ('no', 'NA')")
            message = (
                f'{term} would treat the text "NA" in column "{column}" as a value. If it is missing, '
                f"give --na NA. If not, name it in the term, as in {example}"
            )
            sql_if_null = expression.sql
            for name in (use.name, use.name + WIDENED_SUFFIX):
                sql_if_null = sql_if_null.replace(render_sql(t"{name:identifier}"), "NULL::VARCHAR")
            is_affected = t"{use.name:identifier} = 'NA' AND {expression.sql:sql} IS DISTINCT FROM {sql_if_null:sql}"
            sql = render_sql(t"CASE WHEN {is_affected} THEN error({message}) ELSE {sql:sql} END")
        return sql

    def _add_variable(self, name: str, value: SplitValue, is_whole: bool) -> Variable:
        """Add the columns raw_<name> and, if `value` has a low part, raw_<name>_low."""
        self.columns[f"raw_{name}"] = value.high
        if value.low:
            self.columns[f"raw_{name}_low"] = value.low
        return Variable(f"raw_{name}", f"raw_{name}_low" if value.low else None, value.unit, is_whole)

    def _split_term(self, term: OptionTerm) -> SplitValue:
        """Return a term as doubles. A column that was loaded with a remainder has that as its low part."""
        value = split_value(self._typed_terms[term], self._model.time_unit, self._time_zone)
        expression = self._parsed_model.resolve_term(term, self._schema)
        if expression and expression.column and expression.column.remainder in self._schema:
            return value._replace(low=render_sql(t"{expression.column.remainder.name:identifier}"))
        return value._replace(high=self._add_na_check(term, value.high))

    def _render_option(self, option: str) -> str:
        """Return the term of `option` as a double, or 1 for weights and counts that rows to predict lack."""
        [term] = self._parsed_model.get_option_terms(option)
        is_present = self._parsed_model.resolve_term(term, self._schema) is not None
        return render_double(self._typed_terms[term]) if is_present else "1::DOUBLE"
