"""Parsing of R and fixest model formulas into responses, regressors and fixed effects."""

import re
from itertools import product
from typing import NamedTuple

from groupfit.errors import UsageError
from groupfit.formula.expansion import STRUCTURE_REMEDY, Interaction, expand_terms
from groupfit.formula.r_functions import resolve_functions
from groupfit.formula.r_syntax import END_OF_INPUT, INDEX, RNode, RParser, UnexpectedTokenError, unquote_token
from groupfit.formula.regressors import MAX_DEGREE, Category, Polynomial, Regressor, render_product
from groupfit.formula.shifts import expand_shifts
from groupfit.formula.source_columns import (
    CATEGORY_OPERATORS,
    R_CONSTANTS,
    SourceColumns,
    has_dot,
    iter_names,
    resolve_constants,
    resolve_terms,
    unwrap_shift,
)
from groupfit.formula.spellings import normalize_spellings
from groupfit.formula.sql_keywords import quote_keyword
from groupfit.formula.sql_translation import (
    CATEGORY_FUNCTIONS,
    REMEDIES,
    make_formula_error,
    translate_constants,
    translate_term,
)
lazy from groupfit.runtime.sql import render_sql

LEVEL_POSITION_PATTERN = "[1-9][0-9]{0,2}"  # a longer number, such as a year, can only be a level


class ColumnQuery(NamedTuple):
    """The columns whose presence or type decides what a formula means."""

    names: tuple[str, ...]  # each is a category if it holds words or is declared one
    response: str | None  # if y is a bare column, or a lag or a lead of one
    has_dot: bool


class Formula(NamedTuple):
    """The terms of a formula. Responses, effects and the offset are SQL expressions."""

    responses: tuple[str, ...]
    regressors: tuple[Regressor, ...]
    effects: dict[str, tuple[str, ...]]  # by name, the terms that each fixed effect combines: a^b has a and b
    no_intercept: bool
    endogenous: tuple[Regressor, ...]
    instruments: tuple[Regressor, ...]
    offset: str | None
    has_cbind: bool
    # The numeric variables of interactions whose lower-order terms are absent. R would fit both values of a boolean.
    without_margins: tuple[str, ...]
    # The effects that ivreg would read as instruments: those in y ~ x | z that are neither factor(z) nor a^b.
    ambiguous_effects: tuple[str, ...]
    column_query: ColumnQuery | None  # None if the formula is resolved, or means the same for every source
    response_levels: tuple[str, ...]  # the failure and the success, if y is a category


def parse_formula(text: str, columns: SourceColumns | None = None) -> Formula:
    """Parse a value of --formula, or raise a UsageError that names the unsupported syntax and a remedy.

    Without `columns`, every bare name is read as a number, and `column_query` says what to look up in the source.
    """
    try:
        parser = RParser(text)
        tree = parser.parse_expression()
        parser.expect_token(END_OF_INPUT)
        return _build_formula(expand_shifts(resolve_functions(normalize_spellings(tree))), columns)
    except RecursionError:
        raise make_formula_error("an expression that is nested too deeply") from None
    except UnexpectedTokenError as error:
        if error.token == END_OF_INPUT:
            raise UsageError(f'--formula "{text}" is incomplete: a term or a ) is missing.') from None
        if error.token in REMEDIES:
            raise make_formula_error(error.token) from None
        raise make_formula_error(
            f"{error.token} at this position", "Join terms with +, and put names with special characters in backticks"
        ) from None


def expand_regressors(node: RNode) -> tuple[Regressor, ...]:
    """Return the distinct regressors that one side of a formula expands to."""
    return _build_regressors(expand_terms(node, _build_variable))


def _build_formula(tree: RNode, source_columns: SourceColumns | None) -> Formula:
    """Return the terms in the syntax tree of y ~ x | effects | endogenous ~ instruments."""
    if tree.head != "~":
        raise UsageError('--formula requires a response, a ~ and terms, as in "y ~ x + C(m) | store".')
    columns = source_columns or SourceColumns()
    left, right = resolve_constants(tree, columns).arguments
    instruments = None
    if left.head == "~":  # y ~ w | x ~ z parses as (y ~ w | x) ~ z
        instruments, (left, right) = right, left.arguments
    parts = _flatten_operands(right, "|")
    endogenous = parts.pop() if instruments and len(parts) > 1 else None
    if len(parts) > 2 or (instruments and not endogenous) or left.head == "~":
        raise make_formula_error("these parts", STRUCTURE_REMEDY)
    if left.head == "+" and not any(operand.is_number for operand in left.arguments):
        raise make_formula_error("+ before the ~", "For several responses, write cbind(y, w). For their sum, I(y + w)")
    responses, response_levels = _translate_responses(left, columns)
    effect_nodes = [(sign, node) for part in parts[1:] for sign, node in _flatten_sum(part)]

    terms, offsets, no_intercept = RNode("+"), [], False
    for sign, node in _flatten_sum(parts[0]):
        if node.head in ("0", "1"):
            no_intercept = (node.head == "0") == (sign == "+")
        elif sign == "-":
            terms = RNode("-", (terms, node))
        elif node.head == "offset" and len(node.arguments) == 1:
            offsets.append(quote_keyword(translate_term(node.arguments[0])))
        elif node.head == "[" and node.arguments[0].head == "~" and not instruments:  # as in linearmodels
            endogenous, instruments = node.arguments[0].arguments
        else:
            terms = RNode("+", (*(terms.arguments if terms.head == "+" else [terms]), node))
    no_intercept = no_intercept and not effect_nodes
    iv_parts = [endogenous, instruments] if endogenous and instruments else []
    if any(map(has_dot, iv_parts)):
        raise make_formula_error(".")
    interactions = expand_terms(resolve_terms(terms, columns, [left, *parts[1:], *iv_parts]), _build_variable)
    regressors = _build_regressors(interactions)
    query = _build_column_query(tree, left, [terms, *iv_parts])
    response_categories = [f"C({translate_term(_unwrap_category(left))})"] if response_levels else []
    for regressor in regressors:
        if regressor.text in (*responses, *response_categories):
            raise make_formula_error(f"{regressor.text} on both sides of the ~", "Remove it from one side")
    return Formula(
        responses=responses,
        regressors=regressors,
        effects=dict(effect for sign, node in effect_nodes for effect in _translate_effect(sign, node).items()),
        no_intercept=no_intercept,
        endogenous=expand_regressors(resolve_terms(endogenous, columns)) if endogenous else (),
        instruments=expand_regressors(resolve_terms(instruments, columns)) if instruments else (),
        offset=" + ".join(offsets) or None,
        has_cbind=left.head == "cbind",
        without_margins=_find_variables_without_margins(interactions, has_constant=not no_intercept),
        ambiguous_effects=tuple(
            name
            for sign, node in effect_nodes
            for name in _translate_effect(sign, node)
            if not instruments and node.head not in (*CATEGORY_FUNCTIONS, "^", INDEX)
        ),
        column_query=query if source_columns is None and any(query) else None,
        response_levels=response_levels,
    )


def _translate_responses(left: RNode, columns: SourceColumns) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the SQL of each response on the `left` of a formula, and the two levels of a categorical one."""
    if left.head in ("cbind", "c") and left.arguments:
        return tuple(map(translate_term, left.arguments)), ()
    response = _unwrap_category(left)
    column = unwrap_shift(response)
    levels = columns.response_levels.get(columns.get_column(column), ()) if column.is_name else ()
    if levels:
        response = RNode("==", (response, RNode(render_sql(t"{levels[1]}"))))
    return (translate_term(response),), levels


def _build_column_query(tree: RNode, left: RNode, term_parts: list[RNode]) -> ColumnQuery:
    """Return what to look up in the source for the formula `tree`, which has the response `left`."""
    names = [*iter_names(part, CATEGORY_OPERATORS) for part in term_parts]
    names += [name for name in iter_names(tree) if name.head in R_CONSTANTS]
    response = unwrap_shift(_unwrap_category(left))
    return ColumnQuery(
        tuple(unquote_token(name.head) for name in names),
        unquote_token(response.head) if response.is_name else None,
        any(map(has_dot, term_parts)),
    )


def _flatten_operands(node: RNode, operator: str) -> list[RNode]:
    """Return the operands of a chain of one operator, from left to right."""
    if node.head != operator:
        return [node]
    return [operand for argument in node.arguments for operand in _flatten_operands(argument, operator)]


def _flatten_sum(node: RNode) -> list[tuple[str, RNode]]:
    """Return the (sign, operand) pairs of a chain of + and -."""
    if node.head not in ("+", "-"):
        return [("+", node)]
    *left, right = node.arguments
    return [*(summand for operand in left for summand in _flatten_sum(operand)), (node.head, right)]


def _build_variable(node: RNode) -> Regressor:
    """Return the variable of an operand of the term operators. A polynomial is one variable, as in R."""
    if node.head in (*CATEGORY_FUNCTIONS, "i") and node.arguments:
        return _build_categorical_variable(node)
    if node.head == "poly" and node.arguments:
        polynomial = _parse_polynomial(node)
        return Regressor(polynomial.term, (), polynomial.term, polynomial)
    sql = translate_term(node)
    return Regressor(sql, (), sql)


def _parse_polynomial(call: RNode) -> Polynomial:
    """Return the polynomial of poly(x, 2) or poly(x, 2, raw = TRUE)."""
    term, *options = call.arguments
    is_raw = False
    match options:
        case [*others, RNode("=", (RNode("raw"), RNode("TRUE" | "T" | "FALSE" | "F" as value)))]:
            options, is_raw = others, value[0] == "T"
    degree = options[0].head if options else "1"
    if len(options) > 1 or not (degree.isdecimal() and 1 <= int(degree) <= MAX_DEGREE):
        raise make_formula_error(
            "poly() with these arguments",
            f"For a degree of up to {MAX_DEGREE}, write poly(x, 2), or poly(x, 2, raw = TRUE)",
        )
    return Polynomial(translate_term(term), int(degree), is_raw)


def _build_categorical_variable(call: RNode) -> Regressor:
    """Return the regressor of a call of C(), factor(), relevel() or i(), named in the syntax of --x."""
    function = "i" if call.head == "i" else "C"
    named = {node.arguments[0].head: node.arguments[1] for node in call.arguments if node.head == "="}
    positional = [node for node in call.arguments if node.head != "="]
    has_positional_ref = (
        function == "i" and len(positional) > 1 and (len(positional) > 2 or _is_constant(positional[-1]))
    )
    if has_positional_ref or (call.head == "relevel" and len(positional) > 1):
        named.setdefault("ref", positional.pop())
    if named.keys() - {"ref"} or not 1 <= len(positional) <= (2 if function == "i" else 1):
        raise make_formula_error(f"{call.head}() with these arguments", "Write C(a), C(a, ref = 2) or i(a, x, ref = 2)")
    term, *slopes = map(translate_term, [_unwrap_category(positional[0]), *positional[1:]])
    constants = translate_constants(named["ref"]) if "ref" in named else []
    if constants and call.head == "relevel" and re.fullmatch(LEVEL_POSITION_PATTERN, constants[0]):
        raise make_formula_error(
            f"relevel() with ref = {constants[0]}, which R reads as a position among the levels",
            "To name the level itself, write C(a, ref = 2)",
        )
    arguments = [term, *slopes]
    if constants:
        arguments.append(f"ref = {constants[0]}" if len(constants) == 1 else f"ref = c({', '.join(constants)})")
    category = Category.from_call(function, term, constants, has_slope=bool(slopes))
    return Regressor(f"{function}({', '.join(arguments)})", (category,), slopes[0] if slopes else None)


def _is_constant(node: RNode) -> bool:
    """Return whether `node` is a number, a negation, a string or a call of c()."""
    return node.is_number or node.head[0] == "'" or node.head == "c" or (node.head == "-" and len(node.arguments) == 1)


def _unwrap_category(node: RNode) -> RNode:
    """Return the argument of a call like factor(a), or any other node unchanged."""
    return node.arguments[0] if node.head in CATEGORY_FUNCTIONS and len(node.arguments) == 1 else node


def _build_regressors(interactions: list[Interaction]) -> tuple[Regressor, ...]:
    """Return the distinct products of the interactions' variables. In a name, categories precede the numeric term."""
    regressors = []
    for variables in [*_expand_polynomials(interaction) for interaction in interactions]:
        if variables[0].polynomial:
            regressors.append(variables[0])
            continue
        factors = [variable for variable in variables if variable.categories]
        if sql := render_product([variable.text for variable in variables if not variable.categories]):
            factors.append(Regressor(sql, (), sql))
        categories = tuple(category for factor in factors for category in factor.categories)
        numeric = render_product([factor.numeric for factor in factors if factor.numeric])
        regressors.append(Regressor(":".join(factor.text for factor in factors), categories, numeric or None))
    return tuple(dict.fromkeys(regressors))


def _expand_polynomials(variables: Interaction) -> list[Interaction]:
    """Return an interaction for each combination of the powers of the polynomials among `variables`."""
    if len(variables) > 1 and any(item.polynomial and not item.polynomial.is_raw for item in variables):
        raise make_formula_error(
            "an orthogonal polynomial in an interaction", "For the same fitted values, write poly(x, 2, raw = TRUE) * w"
        )
    choices = [item.polynomial.list_regressors() if item.polynomial else [item] for item in reversed(variables)]
    return [list(reversed(combination)) for combination in product(*choices)]


def _find_variables_without_margins(interactions: list[Interaction], has_constant: bool) -> tuple[str, ...]:
    """Return each numeric variable of an interaction whose other variables don't form a term of the model."""
    margins = [*interactions, []] if has_constant else interactions
    names = (
        variable.text
        for variables in interactions
        for variable in variables
        if not variable.categories and [other for other in variables if other != variable] not in margins
    )
    return tuple(dict.fromkeys(names))


def _translate_effect(sign: str, node: RNode) -> dict[str, tuple[str, ...]]:
    """Return the SQL of each term that one fixed effect combines, by its name. a[x, w] has the names a[x] and a[w]."""
    *operands, last = _flatten_operands(node, "^")
    last, *slopes = last.arguments if last.head == INDEX else [last]
    terms = []
    for operand in map(_unwrap_category, [*operands, last]):
        if sign == "-" or operand.is_operator or operand.is_number or operand.head == "(":
            raise make_formula_error(
                f"{'-' if sign == '-' else operand.head} among the effects",
                "Join effects with +. For one effect of two columns, write a^b",
            )
        sql = translate_term(operand)
        # In run.json, the parentheses keep I(a + b) and I(a^b) from being read as two effects or as a pair.
        terms.append(render_sql(t"({sql:sql})") if operand.head == "I" else sql)
    name = "^".join(terms)
    names = [f"{name}[{_translate_slope(slope)}]" for slope in slopes]
    return dict.fromkeys(names or [name], tuple(terms))


def _translate_slope(node: RNode) -> str:
    """Return the SQL of the x in the effect a[x], in a form that `split_varying_slope` recognizes."""
    if node.head == "[" or not any(iter_names(node)):
        raise make_formula_error("[")
    sql = translate_term(node)
    return sql if sql[0].isalpha() or sql[0] in '"(_' else render_sql(t"({sql:sql})")
