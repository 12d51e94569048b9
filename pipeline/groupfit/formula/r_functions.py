"""The functions in a formula. Each one computes the same value as in R, is rejected, or does not exist in R."""

import re

from groupfit.formula.r_syntax import RNode
from groupfit.formula.sql_translation import make_formula_error

# The argument counts with which a function is tested against R (tests/against_r/test_functions.py).
TESTED_ARGUMENT_COUNTS = {
    **dict.fromkeys(["abs", "sign", "ceiling", "floor", "trunc", "sqrt", "exp", "log2", "log10", "log1p"], (1,)),
    **dict.fromkeys(["sin", "cos", "tan", "asin", "acos", "atan", "gamma", "lgamma"], (1,)),
    **dict.fromkeys(["sinh", "cosh", "tanh", "asinh", "acosh", "atanh"], (1,)),
    **dict.fromkeys(["year", "isoyear", "quarter", "month", "hour", "minute", "second"], (1,)),
    **dict.fromkeys(["log", "round"], (1, 2)),
    "atan2": (2,),
    "ifelse": (3,),
    "substr": (3,),
    "substring": (2, 3),
}
# The other names that DuckDB shares with R, data.table or fixest, each with its specific remedy, if any.
REFUSED_FUNCTIONS = {
    "week": "R's packages and SQL number weeks differently. For the ISO week, write weekofyear(d)",
    "julian": "For the days since 1970, write I(epoch(d) / 86400)",
    "factorial": "Write gamma(x + 1)",
    "length": "In R it counts rows. For the number of characters, write char_length(s)",
    "power": "For a power, write I(x^2)",
    "xor": "For two conditions, write I((x > 5) != (w > 1.5))",
    **dict.fromkeys(["aggregate", "alias", "apply", "bin", "filter", "format", "lcm", "pi", "range", "replace"]),
    **dict.fromkeys(["row", "split", "strftime", "strptime", "switch", "try", "typeof", "version"]),
}
SQL_TERM_REMEDY = "R's function differs from SQL's. For SQL's, pass the model as --y and --x instead"

# C's fmod is exact and has the sign of the dividend. R's remainder has the sign of the divisor.
_HAS_OTHER_SIGN = "(sign(_1 % _2) * sign(_2) < 0)"
# R rounds to the nearer of the two candidates as doubles, and to the even one in a tie.
_FLOOR = "floor(_1 * pow(10, _2))"
_NEARER_SIDE = f"sign((_1 - {_FLOOR} / pow(10, _2)) - (({_FLOOR} + 1) / pow(10, _2) - _1))"
_ROUNDS_UP = f"({_NEARER_SIDE} + abs({_FLOOR} % 2) > 0)"
# R's arithmetic on the doubles _1 and _2. These templates repeat their arguments, so they are filled in after the
# arguments have been rewritten.
R_ARITHMETIC = {
    "r_mod": f"nullif(_1 % _2 + CASE WHEN {_HAS_OTHER_SIGN} THEN _2 ELSE 0 END, 'NaN'::DOUBLE)",
    "r_div": f"nullif(round((_1 - _1 % _2) / _2) - {_HAS_OTHER_SIGN}::INTEGER, 'NaN'::DOUBLE)",
    "r_round": (
        f"CASE WHEN abs(_1) * pow(10, _2) >= 1e15 THEN _1 ELSE ({_FLOOR} + {_ROUNDS_UP}::INTEGER) / pow(10, _2) END"
    ),
}
# Templates that are filled in before the arguments are rewritten, by name and argument count.
R_MACROS = {
    **{(name, 2): f"{name}(_0::DOUBLE, _1::DOUBLE)" for name in R_ARITHMETIC},
    ("r_substr", 3): "substr(left(_0, greatest(trunc(_2)::BIGINT, 0)), greatest(trunc(_1)::BIGINT, 1))",
}
SUBSTRING_DEFAULT_LAST = RNode("1000000")


def resolve_functions(node: RNode) -> RNode:
    """Return the tree with each call that SQL would compute differently replaced by one that computes R's value.

    Raises a UsageError for a call that R has too, but that is not tested against it.
    """
    if not node.arguments:
        return node
    _validate_call(node)
    arguments = tuple(map(resolve_functions, node.arguments))
    match node.head, arguments:
        case "log", (value, base) if base.is_number and float(base.head) in (2, 10):
            return RNode(f"log{float(base.head):.0f}", (value,))
        case "%%" | "%/%", (_, divisor) if not _is_positive_integer(divisor):  # otherwise fmod and fdiv are exact
            return RNode("r_mod" if node.head == "%%" else "r_div", arguments)
        case "round", (_, digits) if digits.head not in ("0", "="):
            magnitude = digits.arguments[0] if digits.head == "-" and len(digits.arguments) == 1 else digits
            if not re.fullmatch(r"1?\d", magnitude.head):
                raise make_formula_error(
                    "round() with these digits", "Use an integer from -19 to 19, as in round(x, 2)"
                )
            return RNode("r_round", arguments)
        case "substr" | "substring", (_, first, last) if first.head != "1" or not _is_positive_integer(last):
            return RNode("r_substr", arguments)
        case "substring", (_, first) if not _is_positive_integer(first):
            return RNode("r_substr", (*arguments, SUBSTRING_DEFAULT_LAST))
    return RNode(node.head, arguments)


def _validate_call(call: RNode) -> None:
    """Raise a UsageError for a rejected function, or for an argument count that is not tested against R."""
    name, argument_count = call.head, len(call.arguments)
    if name in REFUSED_FUNCTIONS:
        raise make_formula_error(f"{name}()", REFUSED_FUNCTIONS[name] or SQL_TERM_REMEDY)
    if (counts := TESTED_ARGUMENT_COUNTS.get(name)) and argument_count not in counts:
        raise make_formula_error(
            f"{name}() with an argument count of {argument_count}", f"Pass {' or '.join(map(str, counts))}"
        )


def _is_positive_integer(node: RNode) -> bool:
    return re.fullmatch(r"[1-9][0-9]*", node.head) is not None
