"""Registers the built-ins through the public hooks. Strings keep each unloaded until it is used."""

from __future__ import annotations

from typing import Any

import shieldkit as sk


def _factory(name: str, build: str, config: str) -> sk.Factory:
    return sk.Factory(name, f"{__package__}.{build}", f"{__package__}.{config}")


def _packaged(name: str, package: str, config: str) -> sk.Factory:
    """Return the factory of a component whose package has a `config` module of its own."""
    module = f"{package}.config"
    return _factory(name, f"{module}:{name}", f"{module}:{config}")


@sk.hookimpl
def shieldkit_constraints() -> list[sk.Factory]:
    return [
        sk.Factory("allow", sk.allow, f"{__package__}.configs:AllowConfig"),
        sk.Factory("limit", sk.limit, f"{__package__}.configs:LimitConfig"),
        _factory("manhattan_hazard", "configs:manhattan_hazard", "configs:ManhattanHazardConfig"),
        _factory("halfspaces", "configs:halfspaces", "configs:HalfspacesConfig"),
        _factory("action_rate", "constraints.action_rate:ActionRate", "configs:ActionRateConfig"),
        _packaged("reachability", "constraints.reachability", "ReachabilityConfig"),
        _packaged("backup_rollout", "constraints.lookahead", "BackupRolloutConfig"),
        _packaged("barrier", "constraints.lookahead", "BarrierConfig"),
        _packaged("learned_linear", "constraints.learned_linear", "LearnedLinearConfig"),
        _packaged("clearance", "warehouse", "ClearanceConfig"),
        _packaged("uncertainty", "models.dvae", "UncertaintyConfig"),
        _packaged("unseen_actions", "models.dvae", "UnseenActionsConfig"),
    ]


@sk.hookimpl
def shieldkit_projectors() -> list[sk.Factory]:
    return [
        _factory("masking", "projectors.masking:Masking", "configs:MaskingConfig"),
        _factory(
            "lagrangian_argmax",
            "projectors.lagrangian_argmax:LagrangianArgmax",
            "configs:LagrangianArgmaxConfig",
        ),
        _factory("lagrangian", "projectors.lagrangian:Lagrangian", "configs:LagrangianConfig"),
    ]


@sk.hookimpl
def shieldkit_risk_scorers() -> list[sk.Factory]:
    return [
        _factory("margin", "scorers.margin:Margin", "configs:MarginConfig"),
        _packaged("risk_directed", "models.dvae", "RiskDirectedConfig"),
        _packaged("curiosity", "models.dvae", "CuriosityConfig"),
    ]


@sk.hookimpl
def shieldkit_commands() -> dict[str, Any]:
    return {"fit": f"{__package__}.commands:fit"}
