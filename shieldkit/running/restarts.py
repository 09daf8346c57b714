"""Saving a shield's state, and putting it back into a shield that it fits."""

from __future__ import annotations

import os
import time
from numbers import Real
from typing import Any

from shieldkit.audit.chain import Head
from shieldkit.errors import InvalidInput
from shieldkit.kernel.blueprint import Blueprint
from shieldkit.kernel.gate import Gate
from shieldkit.model_files import load_model, reading, save_model
from shieldkit.running import state_files
from shieldkit.running.outdated import later_sign
from shieldkit.running.setup import Setup
from shieldkit.running.state_files import FORMAT, KIND, Arrays, Facts
from shieldkit.running.updates import parameter_changes, with_parameters
from shieldkit.spaces.numbers import show

Path = str | os.PathLike[str]


def save(gate: Gate, setup: Setup, path: Path) -> None:
    """Decisions wait only while the state is copied, and not for the disk."""
    with gate.lock:
        blueprint, log = gate.blueprint, gate.log
        arrays, facts = state_files.captured(blueprint, gate.standing, setup)
        facts |= {"time": time.time(), "progress": _progress(gate)}
        facts["log"] = log and log.head and {"head": log.head, "decisions": log.counts()}
    facts["shield"] = state_files.identity(blueprint, setup)
    facts["replaced"] = state_files.replaced(blueprint, setup)
    facts["bases"] = state_files.bases(blueprint)
    save_model(path, KIND, FORMAT, arrays, facts)
    # Only now, or a kill would leave the last file that was written looking outdated.
    with gate.lock:
        if log is not None and facts["log"]:
            gate.write(log.note, "saved", {"decisions": facts["log"]["decisions"]})


def load(
    gate: Gate, setup: Setup, path: Path, env: Any, max_age: Any, accept_outdated: bool
) -> None:
    """Adopt a saved state, or raise and change nothing."""
    if max_age is not None and not (isinstance(max_age, Real) and float(max_age) >= 0):
        raise InvalidInput(f"max_age must be a number of seconds; received {show(max_age)}")
    _, _, arrays, facts = load_model(path, KIND, FORMAT)
    before = after = gate.blueprint
    with reading(path):
        state_files.require_same(facts["shield"], state_files.identity(before, setup))
        state_files.require_updated(facts.get("replaced", {}), before, setup)
        values = state_files.restored_parameters(before.parameters, facts)
        if changes := parameter_changes(before.parameters, values):
            after = with_parameters(before, setup, values, env)
        standing = state_files.restored_standing(after, setup, arrays, facts)
        age, run = (
            time.time() - facts["time"],
            facts["log"] and Head.parse(facts["log"]["head"]).run,
        )
        sign = _sign_in_log(gate, facts)
        if max_age is not None and age > max_age:
            sign = f"it was saved {age:,.0f} s ago, and max_age is {max_age:g}"
        progress = facts["progress"]
    with gate.lock:
        if (here := _progress(gate))["steps"] and here != progress:
            sign = "this shield has executed steps that it does not hold, or met a model error"
        if sign and not accept_outdated:
            raise InvalidInput(
                f"{path}: the state is outdated: {sign}. Save after each step, or give "
                "accept_outdated=True and tell the shield of the missing steps with override"
            )
        learnt = {c.name: c.form.call(None, c.source.learnt) for c in after.constraints}
        try:
            _relearn(after, {name: state_files.learnt_by(name, arrays) for name in learnt})
            if gate.log is not None:
                fields = {"from": run, "age": age, **({"outdated": sign} if sign else {})}
                fields["changes"] = {"parameters": changes} if changes else {}
                gate.write(gate.log.restored, after, fields)
        except BaseException:
            _relearn(after, learnt)
            raise
        if gate.log is not None:
            gate.log.follow(standing.clock)
        gate.standing = standing
        gate.swap(after)


def _progress(gate: Gate) -> Facts:
    """Return what tells whether this very shield has executed a step since, or been surprised."""
    stats = gate.stats
    steps = stats.decisions - stats.by_status["refused"] + stats.overrides
    return {"shield": gate.id, "steps": steps + stats.model_errors}


def _sign_in_log(gate: Gate, facts: Facts) -> str | None:
    if not facts["log"] or gate.log is None or (file := gate.log.path) is None:
        return None
    run, seq, _ = Head.parse(facts["log"]["head"])
    sign = later_sign(file, run, seq, sum(facts["log"]["decisions"]))
    return sign and f"the audit log shows {sign}"


def _relearn(blueprint: Blueprint, learnt: dict[str, Arrays]) -> None:
    for constraint in blueprint.constraints:
        if own := learnt[constraint.name]:
            constraint.form.call(None, constraint.source.relearn, own)
