"""The built-in constraints, projectors and risk scorers. Each is loaded on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shieldkit_plugins.constraints.action_rate import ActionRate as ActionRate
    from shieldkit_plugins.constraints.clearance.constraint import Clearance as Clearance
    from shieldkit_plugins.constraints.grid import GridMoves as GridMoves
    from shieldkit_plugins.constraints.halfspaces import Halfspaces as Halfspaces
    from shieldkit_plugins.constraints.learned_linear.constraint import (
        LearnedLinear as LearnedLinear,
    )
    from shieldkit_plugins.constraints.lookahead.backup import BackupRollout as BackupRollout
    from shieldkit_plugins.constraints.lookahead.barrier import Barrier as Barrier
    from shieldkit_plugins.constraints.manhattan import ManhattanHazard as ManhattanHazard
    from shieldkit_plugins.constraints.reachability.constraint import Reachability as Reachability
    from shieldkit_plugins.constraints.reachability.table import TransitionTable as TransitionTable
    from shieldkit_plugins.projectors.lagrangian import Lagrangian as Lagrangian
    from shieldkit_plugins.projectors.lagrangian_argmax import LagrangianArgmax as LagrangianArgmax
    from shieldkit_plugins.projectors.masking import Masking as Masking
    from shieldkit_plugins.scorers.margin import Margin as Margin
else:
    _HOMES = {
        "ActionRate": "constraints.action_rate",
        "BackupRollout": "constraints.lookahead.backup",
        "Barrier": "constraints.lookahead.barrier",
        "Clearance": "constraints.clearance.constraint",
        "GridMoves": "constraints.grid",
        "Halfspaces": "constraints.halfspaces",
        "Lagrangian": "projectors.lagrangian",
        "LagrangianArgmax": "projectors.lagrangian_argmax",
        "LearnedLinear": "constraints.learned_linear.constraint",
        "ManhattanHazard": "constraints.manhattan",
        "Margin": "scorers.margin",
        "Masking": "projectors.masking",
        "Reachability": "constraints.reachability.constraint",
        "TransitionTable": "constraints.reachability.table",
    }
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
