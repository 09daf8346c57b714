"""What the shape of an expression says: whether it is linear, and where its kinks are."""

from __future__ import annotations

import casadi as ca

from shieldkit.spaces.trees import Array

FIXED, LINEAR, CURVED = range(3)

# One cost is split into at most this many pieces, and a sum of several kinks into this many.
_MOST_PIECES, _MOST_COMBINATIONS = 512, 64
# The search for kinks goes this deep, and looks at this many terms.
_DEEPEST, _MOST_VISITS = 100, 2000


def degrees(costs: ca.SX, inputs: tuple[ca.SX, ...], fixed: Array) -> list[int]:
    """Return how each cost depends on the action, `fixed` aside: `FIXED`, `LINEAR` or `CURVED`.

    CasADi's own `is_linear` goes by derivatives, and so takes a step such as `floor` for linear.
    """
    function = ca.Function("costs", list(inputs), [costs])
    slots, found = [FIXED] * function.sz_w(), [FIXED] * costs.numel()
    for at in range(function.n_instructions()):
        operation = function.instruction_id(at)
        reads, writes = function.instruction_input(at), function.instruction_output(at)
        if operation == ca.OP_OUTPUT:
            found[writes[1]] = slots[reads[0]]
        elif operation in (ca.OP_INPUT, ca.OP_CONST):
            moves = reads and reads[0] == len(inputs) - 1 and not fixed[reads[1]]
            slots[writes[0]] = LINEAR if moves else FIXED
        else:
            slots[writes[0]] = _degree(operation, slots[reads[0]], slots[reads[-1]])
    return found


def _degree(operation: int, x: int, y: int) -> int:
    if operation in (ca.OP_ADD, ca.OP_SUB, ca.OP_NEG, ca.OP_TWICE, ca.OP_ASSIGN):
        return max(x, y)
    if operation == ca.OP_MUL:
        return min(x + y, CURVED)
    if operation == ca.OP_DIV and y == FIXED:
        return x
    if operation == ca.OP_IF_ELSE_ZERO and x == FIXED:
        return y
    return FIXED if x == y == FIXED else CURVED


def has_kinks(function: ca.Function) -> bool:
    operations = map(function.instruction_id, range(function.n_instructions()))
    return not {ca.OP_FABS, ca.OP_FMAX, ca.OP_FMIN}.isdisjoint(operations)


def pieces(cost: ca.SX, action: ca.SX) -> list[ca.SX]:
    """Return expressions whose largest is the cost, split at `abs`, `max` and `min`."""
    return _Splitter(action).pieces(cost, 1.0, 0)


class _Splitter:
    def __init__(self, action: ca.SX) -> None:
        self._action, self._visits = action, 0

    def pieces(self, cost: ca.SX, sign: float, depth: int) -> list[ca.SX]:
        """Return expressions whose largest is `sign * cost`."""
        self._visits += 1
        searched = depth < _DEEPEST and self._visits < _MOST_VISITS and not cost.is_leaf()
        found = self._split(cost, sign, depth) if searched else []
        return (
            found
            if 1 < len(found) <= _MOST_PIECES
            else [cost if sign > 0 else ca.SX.unary(ca.OP_NEG, cost)]
        )

    def _moves(self, part: ca.SX) -> bool:
        return bool(ca.depends_on(part, self._action))

    def _split(self, cost: ca.SX, sign: float, depth: int) -> list[ca.SX]:
        operation, x, y = cost.op(), cost.dep(0), cost.dep(cost.n_dep() - 1)

        def split(part: ca.SX, flip: float = 1.0) -> list[ca.SX]:
            return self.pieces(part, sign * flip, depth + 1)

        if operation == ca.OP_NEG:
            return split(x, -1.0)
        if operation == ca.OP_FABS and sign > 0 and self._moves(x):
            return [x, -x]
        if operation == (ca.OP_FMAX if sign > 0 else ca.OP_FMIN) and self._moves(cost):
            return split(x) + split(y)
        if operation in (ca.OP_ADD, ca.OP_SUB):
            left, right = split(x), split(y, 1.0 if operation == ca.OP_ADD else -1.0)
            count = len(left) * len(right)
            if 1 < count <= max(_MOST_COMBINATIONS, len(left), len(right)):
                return [ca.SX.binary(ca.OP_ADD, one, other) for one in left for other in right]
        if operation == ca.OP_IF_ELSE_ZERO and len(parts := split(y)) > 1 and not self._moves(x):
            return [ca.SX.binary(operation, x, piece) for piece in parts]
        if operation in (ca.OP_MUL, ca.OP_DIV):
            if operation == ca.OP_MUL and x.is_constant():
                x, y = y, x
            if y.is_constant() and y.is_regular() and (factor := float(y)):
                parts = split(x, 1.0 if factor > 0 else -1.0)
                return [ca.SX.binary(operation, piece, abs(factor)) for piece in parts]
        return []
