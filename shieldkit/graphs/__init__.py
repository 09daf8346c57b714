"""Expression graphs: costs as CasADi expressions, and their evaluation with no C compiler.

Importing this package loads CasADi and numba.
"""

from shieldkit.notices import announced

with announced("the interpreter of expression graphs"):
    from shieldkit.graphs.expressions import exact, is_nan, symbols, where
    from shieldkit.graphs.graph import Graph, link
    from shieldkit.graphs.tape import Tape

__all__ = ["Graph", "Tape", "exact", "is_nan", "link", "symbols", "where"]
