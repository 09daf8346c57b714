"""The built-in constraints, projectors and risk scorers. Each is loaded on first use."""

from typing import TYPE_CHECKING

from shieldkit.lazy import lazy_names

if TYPE_CHECKING:
    from shieldkit_plugins.constraints.action_rate import ActionRate as ActionRate
    from shieldkit_plugins.constraints.grid import GridMoves as GridMoves
    from shieldkit_plugins.constraints.halfspaces import Halfspaces as Halfspaces
    from shieldkit_plugins.constraints.learned_linear.constraint import (
        LearnedLinear as LearnedLinear,
    )
    from shieldkit_plugins.constraints.lookahead.avoid.constraint import Avoid as Avoid
    from shieldkit_plugins.constraints.lookahead.backup import BackupRollout as BackupRollout
    from shieldkit_plugins.constraints.lookahead.barrier import Barrier as Barrier
    from shieldkit_plugins.constraints.manhattan import ManhattanHazard as ManhattanHazard
    from shieldkit_plugins.constraints.reachability.constraint import Reachability as Reachability
    from shieldkit_plugins.constraints.reachability.table import TransitionTable as TransitionTable
    from shieldkit_plugins.models.dvae.dream import Dream as Dream
    from shieldkit_plugins.models.dvae.model import DVAE as DVAE
    from shieldkit_plugins.models.dvae.scorers import Curiosity as Curiosity
    from shieldkit_plugins.models.dvae.scorers import RiskDirected as RiskDirected
    from shieldkit_plugins.models.dvae.uncertainty import Uncertainty as Uncertainty
    from shieldkit_plugins.models.dvae.unseen import UnseenActions as UnseenActions
    from shieldkit_plugins.models.dynamics import Dynamics as Dynamics
    from shieldkit_plugins.projectors.fewest_switches import FewestSwitches as FewestSwitches
    from shieldkit_plugins.projectors.lagrangian import Lagrangian as Lagrangian
    from shieldkit_plugins.projectors.lagrangian_argmax import LagrangianArgmax as LagrangianArgmax
    from shieldkit_plugins.projectors.masking import Masking as Masking
    from shieldkit_plugins.scorers.margin import Margin as Margin
    from shieldkit_plugins.warehouse.constraint import Clearance as Clearance
else:
    _HOMES = {
        "ActionRate": "constraints.action_rate",
        "Avoid": "constraints.lookahead.avoid.constraint",
        "BackupRollout": "constraints.lookahead.backup",
        "Barrier": "constraints.lookahead.barrier",
        "Clearance": "warehouse.constraint",
        "Curiosity": "models.dvae.scorers",
        "DVAE": "models.dvae.model",
        "Dream": "models.dvae.dream",
        "Dynamics": "models.dynamics",
        "FewestSwitches": "projectors.fewest_switches",
        "GridMoves": "constraints.grid",
        "Halfspaces": "constraints.halfspaces",
        "Lagrangian": "projectors.lagrangian",
        "LagrangianArgmax": "projectors.lagrangian_argmax",
        "LearnedLinear": "constraints.learned_linear.constraint",
        "ManhattanHazard": "constraints.manhattan",
        "Margin": "scorers.margin",
        "Masking": "projectors.masking",
        "Reachability": "constraints.reachability.constraint",
        "RiskDirected": "models.dvae.scorers",
        "TransitionTable": "constraints.reachability.table",
        "Uncertainty": "models.dvae.uncertainty",
        "UnseenActions": "models.dvae.unseen",
    }
    __all__ = list(_HOMES)
    __getattr__, __dir__ = lazy_names(__name__, _HOMES)
