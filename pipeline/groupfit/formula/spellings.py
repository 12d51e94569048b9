"""Translation of the spellings of statsmodels and fixest, and of R's named arguments, to one R syntax tree."""

from groupfit.formula.r_syntax import RNode, unquote_token
lazy from groupfit.runtime.sql import render_sql

NUMPY_PREFIXES = ("np.", "numpy.")
NUMPY_FUNCTIONS = {
    **{name: name for name in ("abs", "sign", "sqrt", "exp", "log", "log2", "log10", "log1p", "floor", "trunc")},
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "ceil": "ceiling",
    "maximum": "pmax",
    "minimum": "pmin",
    "where": "ifelse",
}
SECOND_PARAMETERS = {"log": "base", "round": "digits", "poly": "degree"}
PI = RNode("pi()")


def normalize_spellings(node: RNode) -> RNode:
    """Return the tree with each synonym replaced by the R that the other modules read."""
    head, arguments = node.head, tuple(map(normalize_spellings, node.arguments))
    if head.startswith(NUMPY_PREFIXES):
        match head.partition(".")[2], arguments:
            case "pi", ():
                return PI
            case "power", (base, exponent):
                return RNode("I", (RNode("^", (base, exponent)),))
            case "square", (base,):
                return RNode("I", (RNode("^", (base, RNode("2"))),))
            case name, (_, *_) if name in NUMPY_FUNCTIONS:
                return RNode(NUMPY_FUNCTIONS[name], arguments)
    match head, arguments:
        case "Q", (RNode(name, ()),) if name[0] in "'\"":
            return RNode(render_sql(t"{unquote_token(name):identifier}"))
        case "i", (first, RNode(name, ()), *options) if name.startswith("i."):
            return _cross_categories(first, RNode(name.removeprefix("i.")), options)
        case "i", (first, RNode("factor" | "as.factor" | "C", (second,)), *options):
            return _cross_categories(first, second, options)
        case "C", (value, RNode("Treatment" | "Treatment()", ())):
            return RNode("C", (value,))
        case "C", (value, RNode("Treatment", (RNode("=", (RNode("reference"), level)),) | (level,))):
            return RNode("C", (value, RNode("=", (RNode("ref"), level))))
        case _, (first, RNode("=", (RNode(name), second)), *others) if SECOND_PARAMETERS.get(head) == name:
            return RNode(head, (first, second, *others))
    return RNode(head, arguments)


def _cross_categories(first: RNode, second: RNode, options: list[RNode]) -> RNode:
    """Return fixest's i(a, i.b, ref = 1, ref2 = 2) as i(a, ref = 1):i(b, ref = 2)."""
    first_options, second_options = [], []
    for option in options:
        match option:
            case RNode("=", (RNode("ref2"), level)):
                second_options.append(RNode("=", (RNode("ref"), level)))
            case _:
                first_options.append(option)
    return RNode(":", (RNode("i", (first, *first_options)), RNode("i", (second, *second_options))))
