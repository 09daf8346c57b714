"""Reading a rule's text into a syntax tree, within limits, and pointing at places in it."""

from __future__ import annotations

import ast
import re
import warnings

from shieldkit.errors import ConfigError
from shieldkit.spaces.numbers import show

#: The most characters in a rule.
MAX_LENGTH = 2_000
#: The deepest that a rule may nest. Each operator in a chain such as `a + b + c` is a level.
MAX_DEPTH = 100

_ALLOWED = (
    *(ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.Call, ast.Constant),
    *(ast.Name, ast.Attribute, ast.Subscript, ast.Slice, ast.List, ast.Tuple),
)
_INSTEAD = {
    ast.BitAnd: "write 'and'",
    ast.BitOr: "write 'or'",
    ast.Invert: "write 'not'",
    ast.BitXor: "write '**' for a power",
    ast.LShift: "write '<'",
    ast.RShift: "write '>'",
    ast.Is: "write '=='",
    ast.IsNot: "write '!='",
}
# What people type, and what Python wants in its place.
_SLIPS = {
    "\N{LESS-THAN OR EQUAL TO}|=<": "<=",
    "\N{GREATER-THAN OR EQUAL TO}|=>": ">=",
    "\N{NOT EQUAL TO}|<>": "!=",
    "(?<![<>=!])=(?!=)": "==",
    r"&&|\bAND\b": "and",
    r"\|\||\bOR\b": "or",
    r"!(?!=)|\bNOT\b": "not",
    "[\N{MINUS SIGN}\N{EN DASH}]": "-",
    "[\N{MULTIPLICATION SIGN}\N{MIDDLE DOT}]": "*",
    "[\u2018\u2019\u201c\u201d]": "'",
}
_NUMBER = re.compile(r"[-+]? ?[\d.]++(?:[eE][-+]?\d++)?")
_STRING_OR_BLANK = re.compile(r"""'[^'\n]*+'|"[^"\n]*+"|(#[^\r\n]*+|\s)""")


class Unusable(ValueError):
    """Part of a rule cannot be compiled. The compiler adds where it is."""


class Source:
    """One expression: its text, and its `tree`, which holds only what the language has."""

    def __init__(self, text: object, label: str) -> None:
        self.label = label
        if not isinstance(text, str) or not text.strip():
            hint = "; for a function, use sk.allow or sk.limit" if callable(text) else ""
            raise ConfigError(
                f"{label} must be text, as in 'speed <= 30'; received {show(text)}{hint}"
            )
        if len(text) > MAX_LENGTH:
            raise ConfigError(
                f"{label} has {len(text):,} characters, and the limit is {MAX_LENGTH:,}; split it "
                "into several rules"
            )
        self._text = text
        # Comments and line breaks become as many spaces, so that positions stay as they are.
        line = _STRING_OR_BLANK.sub(lambda m: " " * len(m[0]) if m[1] else m[0], text)
        self._line = line.lstrip()
        self._indent = len(line) - len(self._line)
        self.tree = self._parsed()
        self._check(self.tree, None, 0)

    def text_of(self, node: ast.expr) -> str:
        return " ".join(self._line.encode()[node.col_offset : node.end_col_offset].decode().split())

    def error(self, node: ast.expr, problem: str) -> ConfigError:
        """Return the error for a problem at a node. What follows a semicolon is the remedy."""
        return self._error_at(len(self._line.encode()[: node.col_offset].decode()), problem)

    def _error_at(self, offset: int, problem: str) -> ConfigError:
        *above, start = self._text[: self._indent + offset].split("\n")
        lines, column = self._text.split("\n"), len(start) + 1
        line = lines[len(above)]
        quoted = line.strip() if len(line) <= 100 else line[max(column - 40, 0) : column + 40]
        where = f"line {len(above) + 1}, " * (len(lines) > 1) + f"column {column} of {quoted!r}"
        what, semicolon, remedy = problem.partition("; ")
        return ConfigError(f"{self.label}: {what}, at {where}{semicolon}{remedy}")

    def _parsed(self) -> ast.expr:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(self._line, mode="eval").body
        except SyntaxError as error:
            if "too many nested" in error.msg:
                raise self._too_deep(0) from None
            for slip, meant in _SLIPS.items():
                if found := re.search(slip, self._line):
                    problem = f"{found[0]!r} cannot be read; write {meant!r}"
                    raise self._error_at(found.start(), problem) from None
            offset = min((error.offset or len(self._line) + 1) - 1, len(self._line))
            raise self._error_at(max(offset, 0), error.msg.partition(". ")[0]) from None
        except (RecursionError, MemoryError):
            raise self._too_deep(0) from None
        except ValueError:
            raise self._error_at(0, "it holds a character that cannot be read") from None

    def _too_deep(self, offset: int) -> ConfigError:
        problem = f"it nests deeper than the limit of {MAX_DEPTH}; split it into several rules"
        return self._error_at(offset, problem)

    def _check(self, node: ast.expr, parent: ast.expr | None, depth: int) -> None:
        if depth >= MAX_DEPTH:
            raise self._too_deep(0)
        if not isinstance(node, _ALLOWED):
            raise self.error(node, f"a rule cannot hold {show(self.text_of(node))}")
        if isinstance(node, ast.Tuple) and not _takes_commas(parent, node):
            raise self.error(
                node, "a comma is out of place; write decimals with a point, and join with 'and'"
            )
        self._check_meaning(node)
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr):
                self._check(child, node, depth + 1)
            elif isinstance(child, ast.keyword):
                raise self.error(node, "a function takes no keywords; give the values in order")
            elif type(child) in _INSTEAD:
                raise self.error(node, f"a rule has no such operator; {_INSTEAD[type(child)]}")

    def _check_meaning(self, node: ast.expr) -> None:
        """Refuse two slips that Python can read, but which let through what they should block."""
        match node:
            case ast.Call(ast.Name("abs" | "norm" as name), [ast.Compare() as inner]):
                raise self.error(
                    inner, f"a comparison is inside {name}; close the bracket before it"
                )
            case ast.BoolOp(_, operands):
                for operand in operands[1:]:
                    bracketed = self._line.encode()[: operand.col_offset].rstrip().endswith(b"(")
                    if _NUMBER.fullmatch(text := self.text_of(operand)) and not bracketed:
                        raise self.error(
                            operand,
                            f"{text} is not a condition; repeat the comparison, or write a list, "
                            "as in 'mode in (1, 2)'",
                        )


def _takes_commas(parent: ast.expr | None, node: ast.Tuple) -> bool:
    if isinstance(parent, ast.Compare):
        return node is parent.comparators[-1] and isinstance(parent.ops[-1], ast.In | ast.NotIn)
    return isinstance(parent, ast.Subscript) and node is parent.slice
