"""What the shape of an expression says: whether it is linear, and where its kinks are."""

from __future__ import annotations

import casadi as ca

from shieldkit.spaces.trees import Array

FIXED, LINEAR, CURVED = range(3)

# One cost is split into at most this many pieces, and is searched this deep for kinks.
_MOST_PIECES = 512
_DEEPEST = 200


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


def pieces(cost: ca.SX, action: ca.SX, sign: float = 1.0, depth: int = 0) -> list[ca.SX]:
    """Return expressions whose largest is `sign * cost`, split at `abs`, `max` and `min`."""
    whole = [cost if sign > 0 else -cost]
    if depth > _DEEPEST or cost.is_leaf():
        return whole
    operation, x, y = cost.op(), cost.dep(0), cost.dep(cost.n_dep() - 1)

    def split(part: ca.SX, flip: float = 1.0) -> list[ca.SX]:
        return pieces(part, action, sign * flip, depth + 1)

    def moves(part: ca.SX) -> bool:
        return bool(ca.depends_on(part, action))

    found = whole
    if operation == ca.OP_NEG:
        found = split(x, -1.0)
    elif operation == ca.OP_FABS and sign > 0 and moves(x):
        found = [x, -x]
    elif operation == (ca.OP_FMAX if sign > 0 else ca.OP_FMIN) and moves(cost):
        found = split(x) + split(y)
    elif operation in (ca.OP_ADD, ca.OP_SUB):
        # A sum is followed down one side only, or a long one would be searched without end.
        flip = 1.0 if operation == ca.OP_ADD else -1.0
        if not moves(y):
            found = [piece + sign * flip * y for piece in split(x)]
        elif not moves(x):
            found = [sign * x + piece for piece in split(y, flip)]
        elif x.is_op(ca.OP_IF_ELSE_ZERO) and y.is_op(ca.OP_IF_ELSE_ZERO):
            left, right = split(x), split(y, flip)
            if len(left) * len(right) <= _MOST_PIECES:
                found = [one + other for one in left for other in right]
    elif operation == ca.OP_IF_ELSE_ZERO and not moves(x):
        found = [ca.SX.binary(operation, x, piece) for piece in split(y)]
    elif operation in (ca.OP_MUL, ca.OP_DIV):
        if operation == ca.OP_MUL and x.is_constant():
            x, y = y, x
        if y.is_constant() and y.is_regular() and (factor := float(y)):
            parts = split(x, 1.0 if factor > 0 else -1.0)
            found = [ca.SX.binary(operation, piece, abs(factor)) for piece in parts]
    return found if 1 < len(found) <= _MOST_PIECES else whole
