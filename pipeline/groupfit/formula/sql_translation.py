"""Translation of R expressions to equivalent SQL, with a remedy for each construct that is not supported."""

import re

from groupfit.errors import UsageError
from groupfit.formula.r_syntax import DOT, INDEX, NAME_PATTERN, RNode, unquote_token
from groupfit.formula.sql_keywords import quote_keyword
lazy from groupfit.runtime.sql import render_sql

SQL_OPERATORS = {"==": "=", "!=": "<>", "&": "AND", "|": "OR", "!": "NOT "}
SQL_FUNCTIONS = {
    "log": "ln",
    "pmax": "greatest",
    "pmin": "least",
    "round": "round_even",  # R rounds ties to even
    "%%": "fmod",
    "%/%": "fdiv",
    "I": "",
    "(": "",
}
BOOLEAN_ALIASES = {"T": "TRUE", "F": "FALSE"}
CATEGORY_FUNCTIONS = ("C", "factor", "as.factor", "relevel")
MAX_RANGE_LENGTH = 1000

QUERY_REMEDY = "Compute it in a .sql source, such as: SELECT *, {} AS z FROM 'data.parquet'"
# By operator or function name. tests/formula/test_remedies.py runs each remedy.
REMEDIES = {
    ".": "It stands for the other columns only among the x. Elsewhere name them, as in y ~ x + w",
    "[": "For an absorbed slope in each level, write y ~ w | a[x]",
    "=": "Pass arguments by position, as in pmax(x, 2), and compare with ==",
    "^": "For a power, write I(x^2). For interactions, write x*w",
    "-": "For a difference, write I(x - w)",
    "%in%": "For a condition, write I(a %in% c(1, 2))",
    "poly": "A polynomial is a separate term, as in y ~ w + poly(x, 2)",
    "offset": "An offset is a separate term, as in y ~ x + offset(w)",
    "interaction": "Among the effects, write a^b. Among the terms, write C(a) * C(b)",
    "scale": QUERY_REMEDY.format("(x - avg(x) OVER ()) / stddev(x) OVER ()"),
    "cut": "Write C(floor(x / 10))",
    **dict.fromkeys(["mean", "sd", "sum"], QUERY_REMEDY.format("x - avg(x) OVER ()")),
    **{
        name: f"The row-wise function is p{name}(x, 0). " + QUERY_REMEDY.format(f"x - {name}(x) OVER ()")
        for name in ("min", "max")
    },
    **dict.fromkeys(["ordered", "as.ordered", "as.character"], "For a category, write C(a)"),
    **dict.fromkeys(["bs", "ns", "s"], "For a linear spline with a knot at 5, write x + pmax(x - 5, 0)"),
    **dict.fromkeys(["sw", "sw0", "csw", "csw0", "mvsw"], "Define each model as a separate fit in a job file"),
    "sunab": (
        "For its effects by cohort and period, let treated be 1 in all rows of the units that are treated by the last "
        "period and 0 in the others, and write y ~ i(ifelse(treated == 1 & period != cohort - 1, "
        "concat(cohort, '_', period), 'base'), ref = 'base') | unit + period"
    ),
    **dict.fromkeys([*CATEGORY_FUNCTIONS, "i"], "A category is a separate term, as in y ~ x + C(a), or C(a, ref = 2)"),
}
DEFAULT_REMEDY = 'Pass it as a SQL term instead, as in --y "y" and --x "x + w"'


def make_formula_error(construct: str, remedy: str | None = None) -> UsageError:
    """Return the error for an unsupported `construct`. By default, the remedy is its entry in REMEDIES."""
    remedy = remedy or REMEDIES.get(construct.removesuffix("()"), DEFAULT_REMEDY)
    return UsageError(f"--formula does not support {construct}. {remedy}.")


def translate_term(node: RNode) -> str:
    """Return the SQL of a whole term, without an enclosing I() or parentheses. It also names the term in results."""
    while node.head in ("I", "(") and len(node.arguments) == 1:
        node = node.arguments[0]
    return node.head if node.head.isidentifier() and not node.arguments else _translate_node(node)


def translate_constants(node: RNode) -> list[str]:
    """Return the SQL constants of 2, "web", c(1, 2) or 1:3. Here double quotes delimit a string, as in R."""
    if node.head in ("c", "(") and node.arguments:
        return [constant for argument in node.arguments for constant in translate_constants(argument)]
    if node.head == ":":
        bounds = [constant for argument in node.arguments for constant in translate_constants(argument)]
        if len(bounds) == 2 and all(re.fullmatch(r"-?\d+", bound) for bound in bounds):
            first, last = sorted(map(int, bounds))
            if last - first < MAX_RANGE_LENGTH:
                return [str(number) for number in range(first, last + 1)]
    if node.is_number or (node.head == "-" and len(node.arguments) == 1 and node.arguments[0].is_number):
        return [_translate_node(node)]
    if node.head[0] in "'\"":
        return [render_sql(t"{unquote_token(node.head)}")]
    if node.head in (*BOOLEAN_ALIASES, *BOOLEAN_ALIASES.values()):
        return [BOOLEAN_ALIASES.get(node.head, node.head)]
    raise make_formula_error(f"{node.head} as a value", "Write a number, a quoted string, or several as in c(1, 2)")


def _translate_node(node: RNode) -> str:
    """Return the SQL of a name, a constant, an operation or a call."""
    head, arguments = node
    if head in (DOT, "[", INDEX):
        raise make_formula_error(head[0])
    if not arguments:
        needs_quotes = head[0] == "`" or ("." in head and re.fullmatch(NAME_PATTERN, head))
        return render_sql(t"{unquote_token(head):identifier}") if needs_quotes else quote_keyword(head)
    if head in (":", "~", "="):
        raise make_formula_error(head if head == "=" else f"{head} inside an expression")
    if head == "%in%":  # in R, a missing value belongs to no set
        value, constants = _translate_operand(arguments[0]), translate_constants(arguments[1])
        return render_sql(t"coalesce({value:sql} IN ({constants:sql}), false)")
    arguments = _resolve_boolean_aliases(node)
    if node.is_operator and head not in SQL_FUNCTIONS:
        return _translate_operation(head, arguments)
    return _translate_call(head, arguments)


def _translate_call(function: str, arguments: tuple[RNode, ...]) -> str:
    """Return the SQL of a function call."""
    is_conversion = function in ("is.na", "as.numeric", "as.integer") and len(arguments) == 1
    if function in REMEDIES or ("." in function and not is_conversion):
        raise make_formula_error(f"{function}()")
    match function, list(map(_translate_node, arguments)):
        case "round", [value]:
            return render_sql(t"round_even({value:sql}, 0)")
        case "is.na", [value]:
            return render_sql(t"(({value:sql}) IS NULL)")
        case "as.numeric", [value]:
            return render_sql(t"({value:sql})::DOUBLE")
        case "as.integer", [value]:
            return render_sql(t"trunc(({value:sql})::DOUBLE)")
        case "log", [value, base]:
            return render_sql(t"(ln({value:sql}) / ln({base:sql}))")
        case "I", [_, _, *_]:
            raise make_formula_error("I() with several arguments", "Write I(x) + I(w)")
        case _, values:
            return render_sql(t"{SQL_FUNCTIONS.get(function, function):sql}({values:sql})")


def _resolve_boolean_aliases(node: RNode) -> tuple[RNode, ...]:
    """Return the arguments of `node`, with T and F as booleans in a logical context. In T > 30, T is a column."""
    head, arguments = node
    is_boolean_comparison = head in ("==", "!=") and not any(
        argument.is_number or argument.head[0] == "'" for argument in arguments
    )
    if is_boolean_comparison or head in ("&", "|", "ifelse"):
        return tuple(item if item.arguments else RNode(BOOLEAN_ALIASES.get(item.head, item.head)) for item in arguments)
    return arguments


def _translate_operation(operator: str, arguments: tuple[RNode, ...]) -> str:
    """Return the SQL of a unary or binary operation, with parentheses where SQL's precedence differs."""
    sql_operator = SQL_OPERATORS.get(operator, operator)
    if len(arguments) == 1:  # SQL parses -x^2 as (-x)^2, and two minus signs as a comment
        return sql_operator + _translate_operand(arguments[0])
    left, right = map(_translate_operand if operator == "^" else _translate_node, arguments)  # and a^b^c as (a^b)^c
    return render_sql(t"{left:sql} {sql_operator:sql} {right:sql}")


def _translate_operand(node: RNode) -> str:
    """Return the SQL of `node`, in parentheses if it is an operation."""
    sql = _translate_node(node)
    return render_sql(t"({sql:sql})") if node.is_operator else sql
