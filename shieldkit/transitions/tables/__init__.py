"""From a table with a row for each moment to steps. Importing this package loads pandas."""

from shieldkit.transitions.tables.options import Options
from shieldkit.transitions.tables.steps import read_steps

__all__ = ["Options", "read_steps"]
