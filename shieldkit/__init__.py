"""A runtime safety shield between any policy and any Gymnasium environment."""

from typing import TYPE_CHECKING

from shieldkit import envs
from shieldkit.audit.options import Audit
from shieldkit.config.hookspecs import Factory, hookimpl
from shieldkit.constraint import (
    Constraint,
    Context,
    LinearConstraint,
    Linearization,
    Outcome,
    RowConstraint,
)
from shieldkit.correction.problem import Problem, SingleProblem
from shieldkit.correction.projector import Projection, Projector, RiskScorer
from shieldkit.deadline import time_is_up
from shieldkit.decision import Decision, Decisions, Reason, Status
from shieldkit.errors import (
    AuditError,
    ComponentError,
    ConfigError,
    InvalidInput,
    NoSafeAction,
    NotANumber,
    ShieldError,
    ShieldWarning,
    UnsafeSetup,
    WrongModel,
)
from shieldkit.guard import Guard
from shieldkit.lazy import lazy_names
from shieldkit.rules.functions import allow, limit
from shieldkit.rules.words.rule import rule
from shieldkit.shield import Shield
from shieldkit.softness import soft
from shieldkit.stats import Stats
from shieldkit.tracing.reports import Compilation
from shieldkit.wrappers import ShieldWrapper, Step, VectorShieldWrapper, wrap

if TYPE_CHECKING:
    from shieldkit.checking import check
    from shieldkit.config.options import Config, ConfigPath, Function
    from shieldkit.config.shield_config import ShieldConfig, load_config
    from shieldkit.transitions import Transitions
    from shieldkit.transitions.recorder import record

# Loaded on first use, so that importing the package stays quick.
_LAZY = {
    "Config": "config.options",
    "ConfigPath": "config.options",
    "Function": "config.options",
    "ShieldConfig": "config.shield_config",
    "Transitions": "transitions",
    "check": "checking",
    "checking": "checking",
    "load_config": "config.shield_config",
    "record": "transitions.recorder",
    "testing": "testing",
}

__all__ = [
    "Audit",
    "AuditError",
    "Compilation",
    "ComponentError",
    "Config",
    "ConfigError",
    "ConfigPath",
    "Constraint",
    "Context",
    "Decision",
    "Decisions",
    "Factory",
    "Function",
    "Guard",
    "InvalidInput",
    "LinearConstraint",
    "Linearization",
    "NoSafeAction",
    "NotANumber",
    "Outcome",
    "Problem",
    "Projection",
    "Projector",
    "Reason",
    "RiskScorer",
    "RowConstraint",
    "Shield",
    "ShieldConfig",
    "ShieldError",
    "ShieldWarning",
    "ShieldWrapper",
    "SingleProblem",
    "Stats",
    "Status",
    "Step",
    "Transitions",
    "UnsafeSetup",
    "VectorShieldWrapper",
    "WrongModel",
    "allow",
    "check",
    "envs",
    "hookimpl",
    "limit",
    "load_config",
    "record",
    "rule",
    "soft",
    "time_is_up",
    "wrap",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_names(
        __name__, _LAZY, "the built-in constraints, projectors and scorers are in shieldkit_plugins"
    )
