"""Registers the built-ins through the public hooks. Strings keep each unloaded until it is used."""

from __future__ import annotations

from typing import Any

import shieldkit as sk


def _plain(name: str, component: str) -> sk.Factory:
    """Return a factory whose options are the component's parameters, as they are."""
    return sk.Factory(name, f"{__package__}:{component}")


def _spelt(name: str, spelling: str) -> sk.Factory:
    config = f"{__package__}.configs:{spelling}"
    return sk.Factory(name, f"{config}.build", config)


@sk.hookimpl
def shieldkit_constraints() -> list[sk.Factory]:
    return [
        _spelt("allow", "Allow"),
        _spelt("limit", "Limit"),
        sk.Factory("rule", "shieldkit:rule"),
        _spelt("manhattan_hazard", "ManhattanHazard"),
        _spelt("halfspaces", "Halfspaces"),
        _plain("action_rate", "ActionRate"),
        _spelt("reachability", "Reachability"),
        _spelt("avoid", "Avoid"),
        _spelt("avoid_in_simulator", "AvoidInSimulator"),
        _spelt("backup_rollout", "BackupRollout"),
        _spelt("barrier", "Barrier"),
        _spelt("learned_linear", "LearnedLinear"),
        _plain("clearance", "Clearance"),
        _spelt("uncertainty", "Uncertainty"),
        _spelt("unseen_actions", "UnseenActions"),
    ]


@sk.hookimpl
def shieldkit_projectors() -> list[sk.Factory]:
    return [
        _plain("masking", "Masking"),
        _plain("lagrangian_argmax", "LagrangianArgmax"),
        _plain("lagrangian", "Lagrangian"),
        _plain("fewest_switches", "FewestSwitches"),
    ]


@sk.hookimpl
def shieldkit_risk_scorers() -> list[sk.Factory]:
    return [
        _plain("margin", "Margin"),
        _spelt("risk_directed", "RiskDirected"),
        _spelt("curiosity", "Curiosity"),
    ]


@sk.hookimpl
def shieldkit_commands() -> dict[str, Any]:
    return {"fit": f"{__package__}.commands:fit"}
