"""Translating the kernel's few scalar functions to C, so that they are written only once.

It knows assignments, `if`, arithmetic and indexing, and raises on anything else. Division and
remainders of whole numbers agree with Python's only where nothing is negative.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from shieldkit.export.printer import function, number

_OPERATORS: dict[type, str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "/", ast.Mod: "%"},
    **{ast.BitAnd: "&", ast.BitXor: "^", ast.RShift: ">>", ast.And: "&&", ast.Or: "||"},
    **{ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "=="},
}
_POINTER = "double *"


def translated(original: Any, name: str, returns: str, arguments: list[str], whole: str) -> str:
    """Return a function as C, given its arguments' types and the type for its whole numbers."""
    original = getattr(original, "py_func", original)
    (tree,) = ast.parse(inspect.getsource(original)).body
    assert isinstance(tree, ast.FunctionDef)
    given = dict(zip([each.arg for each in tree.args.args], arguments, strict=True))
    translator = _Translator(given, original.__globals__, whole)
    body = list(translator.block(tree.body[1:]))  # the first is the docstring
    declared = [_declared(*pair) + ";" for pair in translator.types.items() if pair[0] not in given]
    head = f"{returns} {name}({', '.join(_declared(*pair) for pair in given.items())})"
    return function(head, declared + body)


def _declared(name: str, kind: str) -> str:
    return f"{kind} {name}".replace("* ", "*")


class _Translator:
    def __init__(self, types: Mapping[str, str], constants: Mapping[str, Any], whole: str) -> None:
        self.types, self._constants, self._whole = dict(types), constants, whole

    def block(self, nodes: list[ast.stmt]) -> Iterator[str]:
        for node in nodes:
            match node:
                case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                    yield from self._assigned(targets, values)
                case ast.Assign([target], value):
                    yield from self._assigned([target], [value])
                case ast.AugAssign(target, operator, value):
                    yield from self._assigned([target], [ast.BinOp(target, operator, value)])
                case ast.If(test, body, []):
                    yield f"if ({self._bare(test)}) {{"
                    yield from (f"    {line}" for line in self.block(body))
                    yield "}"
                case ast.Return(ast.expr() as value):
                    yield f"return {self._bare(value)};"
                case _:
                    raise NotImplementedError(f"no C for: {ast.unparse(node)}")

    def _assigned(self, targets: list[ast.expr], values: list[ast.expr]) -> Iterator[str]:
        for at, (target, value) in enumerate(zip(targets, values, strict=True)):
            # C assigns one at a time, so no later value may read what was just written.
            later = {ast.unparse(part) for each in values[at + 1 :] for part in ast.walk(each)}
            if ast.unparse(target) in later:
                raise NotImplementedError(f"no C for a swap of {ast.unparse(target)}")
            if isinstance(target, ast.Name):
                self.types.setdefault(target.id, self._value(value)[1])
            yield f"{self._bare(target)} = {self._bare(value)};"

    def _bare(self, node: ast.expr) -> str:
        code = self._value(node)[0]
        bracketed = isinstance(node, ast.BinOp | ast.BoolOp | ast.Compare | ast.IfExp)
        return code[1:-1] if bracketed else code

    def _value(self, node: ast.expr) -> tuple[str, str]:
        """Return an expression, and its type."""
        match node:
            case ast.Name(name) if name in self.types:
                return name, self.types[name]
            case ast.Name(name):
                return self._value(ast.Constant(self._constants[name]))
            case ast.Constant(int(value)):
                return f"UINT64_C({value:#x})" if value >= 2**31 else str(value), self._whole
            case ast.Constant(float(value)):
                return number(value), "double"
            case ast.Subscript(array, ast.Slice(ast.expr() as start, None, None)):
                return f"({self._bare(array)} + {self._value(start)[0]})", _POINTER
            case ast.Subscript(array, index):
                return f"{self._bare(array)}[{self._bare(index)}]", "double"
            case ast.BinOp(left, operator, right):
                return self._joined(operator, [left, right])
            case ast.BoolOp(logic, operands):
                return self._joined(logic, operands)
            case ast.Compare(left, [comparison], [right]):
                return self._joined(comparison, [left, right])
            case ast.Compare(left, [first, second], [middle, right]):
                links: list[ast.expr] = [ast.Compare(left, [first], [middle])]
                return self._joined(ast.And(), [*links, ast.Compare(middle, [second], [right])])
            case ast.IfExp(test, chosen, otherwise):
                (code, kind), other = self._value(chosen), self._value(otherwise)[0]
                return f"({self._value(test)[0]} ? {code} : {other})", kind
            case ast.Call(ast.Name("int" | "float" as cast), [value]):
                kind = self._whole if cast == "int" else "double"
                return f"({kind}){self._value(value)[0]}", kind
            case ast.Call(ast.Name("max"), [left, right]):
                return self._value(ast.IfExp(ast.Compare(right, [ast.Gt()], [left]), right, left))
        raise NotImplementedError(f"no C for: {ast.unparse(node)}")

    def _joined(self, operator: ast.AST, operands: list[ast.expr]) -> tuple[str, str]:
        codes, kinds = zip(*map(self._value, operands), strict=True)
        kind = "double" if "double" in kinds else self._whole
        return "(" + f" {_OPERATORS[type(operator)]} ".join(codes) + ")", kind
