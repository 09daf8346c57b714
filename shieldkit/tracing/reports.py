"""What became of each of the user's functions."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Compilation:
    """Whether one function of a constraint runs as a graph, and if not, why.

    Attributes:
        constraint: The constraint's name.
        function: The function's part in it, such as "step".
        compiled: Whether it has a graph.
        defines: Whether that graph verifies actions in the function's place.
        reason: Why it has none, or why a `static` function still verifies.
        line: The `file:line` that stopped the trace, if one did.

    Examples:
        >>> import numpy as np
        >>> import shieldkit as sk
        >>> from gymnasium.spaces import Box
        >>> rule = sk.limit(lambda obs, a: np.median(a), at_most=0.9, name="speed")
        >>> (report,) = sk.Shield(Box(-1, 1, (3,)), Box(-1, 1, (3,)), [rule]).compilations()
        >>> report.compiled, report.reason
        (False, "NumPy's median cannot be traced")
    """

    constraint: str
    function: str
    compiled: bool
    defines: bool = False
    reason: str | None = None
    line: str | None = None

    def __str__(self) -> str:
        subject = f"constraint {self.constraint!r}: its {self.function}"
        if self.reason is None:
            return f"{subject} is compiled" + ", and the graph is the definition" * self.defines
        fate = "compiled, but still verifies" if self.compiled else "not compiled"
        return f"{subject} is {fate}: {self.reason}" + (f" ({self.line})" if self.line else "")
