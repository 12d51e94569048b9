"""A parser for the subset of R's syntax that formulas use. R's operator precedence differs from SQL's."""

import re
from typing import NamedTuple

from groupfit.errors import UsageError

QUOTED_PATTERN = r"""'(?:[^']|'')*'|"(?:[^"]|"")+\""""
NUMBER_PATTERN = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
NAME_PATTERN = r"(?:[^\W\d]|\.(?=[^\W\d]))[\w.]*"
TOKEN_PATTERN = re.compile(rf"{QUOTED_PATTERN}|`[^`]+`|{NUMBER_PATTERN}|{NAME_PATTERN}|%[^%\s]*%|[=!<>]=|\*\*|\S")
BINARY_PRECEDENCE = {
    "~": 1,
    "|": 2,
    "&": 3,
    **dict.fromkeys(["==", "!=", "<", "<=", ">", ">="], 5),
    **dict.fromkeys(["+", "-"], 6),
    **dict.fromkeys(["*", "/"], 7),
    **dict.fromkeys(["%%", "%/%", "%in%"], 8),
    ":": 9,
    "^": 11,
}
UNARY_PRECEDENCE = {"!": 4, "+": 10, "-": 10}
END_OF_INPUT = ""
INDEX = "[]"  # the head of a[x], whose arguments are a and then x
DOT = "."  # in a formula, the other columns


class RNode(NamedTuple):
    """A syntax tree node: an operator, call or `(` with arguments, or a name or constant. `=` is a named argument."""

    head: str
    arguments: tuple[RNode, ...] = ()

    @property
    def is_operator(self) -> bool:
        return self.head in BINARY_PRECEDENCE or self.head in UNARY_PRECEDENCE

    @property
    def is_name(self) -> bool:
        """Whether this is a name, which may be in backticks or double quotes."""
        return not self.arguments and (self.head[0] in '`"' or re.fullmatch(NAME_PATTERN, self.head) is not None)

    @property
    def is_number(self) -> bool:
        return re.fullmatch(NUMBER_PATTERN, self.head) is not None


class UnexpectedTokenError(UsageError):
    """A syntax error. The caller, which knows the option that holds the text, raises the final message."""

    def __init__(self, token: str) -> None:
        super().__init__(token)
        self.token = token


class RParser:
    """A precedence-climbing parser that consumes the tokens of a text from left to right."""

    def __init__(self, text: str) -> None:
        tokens = ["^" if token == "**" else token for token in TOKEN_PATTERN.findall(text)]
        self._token_stack = [END_OF_INPUT, *reversed(tokens)]

    def accept_token(self, token: str) -> bool:
        """Consume the next token if it equals `token`, and return whether it did."""
        if self._token_stack[-1] != token:
            return False
        self._token_stack.pop()
        return True

    def expect_token(self, token: str) -> None:
        """Consume the next token, or raise an UnexpectedTokenError if it is not `token`."""
        if not self.accept_token(token):
            raise UnexpectedTokenError(self._token_stack[-1])

    def parse_expression(self, outer_precedence: int = 0) -> RNode:
        """Parse the longest expression whose operators have a higher precedence than `outer_precedence`."""
        node = self._parse_operand()
        if self.accept_token("["):
            node = RNode(INDEX, (node, *self._parse_arguments("]")))
        while BINARY_PRECEDENCE.get(self._token_stack[-1], 0) > outer_precedence:
            operator = self._token_stack.pop()
            is_right_associative = operator == "^"
            node = RNode(operator, (node, self.parse_expression(BINARY_PRECEDENCE[operator] - is_right_associative)))
        return node

    def _parse_operand(self) -> RNode:
        """Parse a unary operation, a parenthesized expression, a call, a name or a constant."""
        token = self._token_stack.pop()
        if token in UNARY_PRECEDENCE:
            return RNode(token, (self.parse_expression(UNARY_PRECEDENCE[token]),))
        if token in ("(", "["):
            node = RNode(token, (self.parse_expression(),))
            self.expect_token(")" if token == "(" else "]")
            return node
        if re.fullmatch(NAME_PATTERN, token) and self.accept_token("("):
            if token in ("Treatment", "pi") and self.accept_token(")"):
                return RNode(f"{token}()")
            return RNode(token, self._parse_arguments(")"))
        if token == DOT or re.fullmatch(f"{QUOTED_PATTERN}|`.+`|{NUMBER_PATTERN}|{NAME_PATTERN}", token, re.DOTALL):
            return RNode(token)
        raise UnexpectedTokenError(token)

    def _parse_arguments(self, closing_token: str) -> tuple[RNode, ...]:
        """Parse one or more arguments, and the token that ends them."""
        arguments = [self._parse_argument()]
        while self.accept_token(","):
            arguments.append(self._parse_argument())
        self.expect_token(closing_token)
        return tuple(arguments)

    def _parse_argument(self) -> RNode:
        """Parse a positional or named argument of a call."""
        node = self.parse_expression()
        return RNode("=", (node, self.parse_expression())) if self.accept_token("=") else node


def unquote_token(token: str) -> str:
    """Return a name or string without its single quotes, double quotes or backticks."""
    if len(token) > 1 and token[0] == token[-1] and token[0] in "'\"`":
        return token[1:-1].replace(token[0] * 2, token[0])
    return token


def mask_nested_text(term: str) -> str:
    """Return `term` with each character that is quoted, or inside parentheses or brackets, replaced by `_`."""
    depth, characters = 0, []
    for character in re.sub(QUOTED_PATTERN, lambda match: "_" * len(match[0]), term):
        depth -= character in ")]"
        characters.append("_" if depth else character)
        depth += character in "(["
    return "".join(characters)


def split_top_level(term: str, separator_pattern: str) -> list[str]:
    """Split `term` at the matches of `separator_pattern` that are outside quotes and parentheses."""
    matches = re.finditer(separator_pattern, mask_nested_text(term))
    bounds = [0, *(index for match in matches for index in match.span()), len(term)]
    return [term[start:stop].strip() for start, stop in zip(bounds[::2], bounds[1::2], strict=True)]


def split_varying_slope(effect: str) -> tuple[str, str | None]:
    """Return (a, x) for the effect a[x], and otherwise (effect, None). A constant, as in tags[1], is SQL's index."""
    match = re.fullmatch(r"(.+)\[(_+)\]", mask_nested_text(effect))
    if not match or not re.match(r'\s*(?:[^\W\d]|["(])', slope := effect[slice(*match.span(2))]):
        return effect, None
    return effect[: match.end(1)].strip(), slope.strip()


def parse_log_or_sqrt(term: str) -> tuple[str, str]:
    """Return ("log" or "sqrt", argument) if `term` is a single such call, and otherwise ("", term).

    A lag or a lead of such a call counts as the call of the shifted argument.
    """
    if shift := re.fullmatch(r"(?i)(lag|lead|l|f)\s*\((_+)\)", mask_nested_text(term)):
        value, *offsets = split_top_level(term[slice(*shift.span(2))], ",")
        function, argument = parse_log_or_sqrt(value)
        return (function, f"{shift[1]}({', '.join([argument, *offsets])})") if function else ("", term)
    if call := re.fullmatch(r"(?i)(ln|log|log2|log10|log1p|sqrt)\s*\((_+)\)", mask_nested_text(term)):
        argument = split_top_level(term[slice(*call.span(2))], ",")[-1]
        return "sqrt" if call[1].lower() == "sqrt" else "log", argument
    return "", term
