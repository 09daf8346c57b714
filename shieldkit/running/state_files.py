"""Where a shield stands and what it has learnt, as arrays and JSON: the format `shield-state`."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from shieldkit import errors
from shieldkit.arguments import MAX_ENVIRONMENTS
from shieldkit.audit.encoding import describe_space, plain
from shieldkit.errors import InvalidInput, ShieldError
from shieldkit.kernel.blueprint import Blueprint
from shieldkit.kernel.inputs import Batch
from shieldkit.kernel.standing import Standing
from shieldkit.running.definitions import basis_of
from shieldkit.running.setup import Setup
from shieldkit.spaces import trees
from shieldkit.spaces.layout import from_leaves, leaves_of
from shieldkit.spaces.parameters import Values
from shieldkit.spaces.trees import Array

KIND, FORMAT = "shield-state", 1

Arrays = dict[str, Array]
Facts = dict[str, Any]


def captured(blueprint: Blueprint, standing: Standing, setup: Setup) -> tuple[Arrays, Facts]:
    """Return copies of all that a later decision depends on. Hold the gate's lock."""
    arrays = {name: view.copy() for name, view in _views(blueprint, standing).items()}
    for constraint in blueprint.constraints:
        for key, value in constraint.form.call(None, constraint.source.learnt).items():
            arrays[f"learnt.{_key(constraint.name)}.{key}"] = np.array(value)
    if standing.history is not None:
        arrays["history"] = standing.history.entries()
    declared = setup.declared.named()
    facts = {
        "environments": standing.clock.size,
        "seeds": standing.clock.seeds,
        "width": standing.width,
        "doubts": [
            [row, type(e).__name__, e.brief, e.component] for row, e in standing.doubts.items()
        ],
        "awaited": _awaited(standing, arrays),
        "updated": {
            name: {"from": declared.get(name), "to": value}
            for name, value in blueprint.parameters.named().items()
            if value != declared.get(name)
        },
    }
    return arrays, plain(facts)


def identity(blueprint: Blueprint, setup: Setup) -> Facts:
    """Return what must be the same in the shield that loads a state."""
    spaces, names = blueprint.spaces, blueprint.spaces.names.as_dict()
    facts: Facts = plain(
        {
            "observation_space": _digest(describe_space(spaces.observations.space)),
            "action_space": _digest(describe_space(spaces.actions.space)),
            "observation_names": _digest(names.get("observation")),
            "action_names": _digest(names.get("action")),
            "step_seconds": names.get("step_seconds"),
            "constraints": dict(
                zip([c.name for c in blueprint.constraints], setup.definitions, strict=True)
            ),
        }
    )
    return facts


def require_same(saved: Facts, ours: Facts) -> None:
    differing = [f"its {key} differs" for key in ours if saved[key] != ours[key]]
    theirs, here = saved["constraints"], ours["constraints"]
    if theirs != here:
        differing[-1:] = [
            f"constraint {name!r} is "
            + ("new" if name not in theirs else "different" if name in here else "missing")
            for name in {**theirs, **here}
            if theirs.get(name) != here.get(name)
        ]
    if differing:
        raise InvalidInput(
            f"it is the state of another shield: here, {'; '.join(differing[:4])}. Build the "
            "shield as it was when it was saved, load the state, and then call update"
        )


def replaced(blueprint: Blueprint, setup: Setup) -> Facts:
    """Return the marks of what the constructor gave, and updates that no state holds replaced."""
    if setup.first is None:
        return {}
    now = [setup.marks(blueprint, values) for values in (setup.declared, blueprint.parameters)]
    return {
        what: mark for what, mark in setup.first.items() if all(mark != n.get(what) for n in now)
    }


def require_updated(replaced: Facts, blueprint: Blueprint, setup: Setup) -> None:
    """Raise if this shield was built as the saved one was before an update."""
    ours = setup.marks(blueprint, blueprint.parameters) if replaced else {}
    for what, mark in replaced.items():
        if ours.get(what) == mark:
            raise InvalidInput(
                f"an update had changed {what}, and this shield has it as it was before. Build "
                "the shield from the newer constraints or config, and then load the state"
            )


def bases(blueprint: Blueprint) -> Facts:
    return {c.name: basis for c in blueprint.constraints if (basis := basis_of(c, True))}


def restored_parameters(values: Values, facts: Facts) -> Values:
    """Return the values with the saved updates. What was never updated stays as it is now."""
    now, changes = plain(values.named()), {}
    for name, change in facts["updated"].items():
        if name in now and now[name] not in (change["from"], change["to"]):
            raise InvalidInput(
                f"it has parameter {name!r} updated from {change['from']} to {change['to']}, but "
                f"this shield has {now[name]}; build it with one of those, load the state, and "
                "then call update"
            )
        if name in now:
            changes[name] = np.array(change["to"], np.float64)  # which reads "Infinity" too
    return values.changed(changes, adding=False)


def restored_standing(blueprint: Blueprint, setup: Setup, arrays: Arrays, facts: Facts) -> Standing:
    """Return a new standing, or raise if the arrays do not fit these constraints."""
    for name, basis in bases(blueprint).items():
        if facts.get("bases", {}).get(name, basis) != basis:
            raise InvalidInput(
                f"it is the state of another shield: here, constraint {name!r} has another model, "
                "or plans around other limits. Build the shield as it was when it was saved"
            )
    standing, size = Standing(blueprint, 0), facts["environments"]
    if not 0 < size <= MAX_ENVIRONMENTS or arrays["clock.ticks"].shape != (size,):
        raise ValueError("its clock does not match its number of environments")
    standing.grow(size)
    standing.keep_history(setup.history_for(blueprint))
    for name, view in _views(blueprint, standing).items():
        if name not in arrays or (arrays[name].shape, arrays[name].dtype) != (
            view.shape,
            view.dtype,
        ):
            raise InvalidInput(
                f"it is the state of another shield: its {name} does not have shape {view.shape}"
            )
        view[...] = arrays[name]
    standing.clock.seeds = tuple(map(int, facts["seeds"]))
    standing.width = facts["width"] and int(facts["width"])
    if standing.history is not None and "history" in arrays:
        standing.history.fill(arrays["history"])
    for row, kind, message, component in facts["doubts"]:
        known = getattr(errors, kind, None)
        is_ours = isinstance(known, type) and issubclass(known, ShieldError)
        standing.doubts[int(row)] = doubt = (known if is_ours else ShieldError)(message)  # type: ignore[misc]
        doubt.component = str(component)
    _await(standing, blueprint, arrays, facts["awaited"])
    return standing


def learnt_by(name: str, arrays: Mapping[str, Array]) -> Arrays:
    prefix = f"learnt.{_key(name)}."
    return {key.removeprefix(prefix): a for key, a in arrays.items() if key.startswith(prefix)}


def _views(blueprint: Blueprint, standing: Standing) -> Arrays:
    views = {f"clock.{name}": array for name, array in standing.clock.arrays().items()}
    for constraint in blueprint.constraints:
        for kind, array in standing.arrays_of(constraint.name).items():
            views[f"{kind}.{_key(constraint.name)}"] = array
    return {name: array[: standing.clock.size] for name, array in views.items()}


def _awaited(standing: Standing, arrays: Arrays) -> list[Facts]:
    """Put each awaited call into the arrays as a batch. Return what JSON has to hold of them."""
    calls = []
    for number, (row, (inputs, action, live)) in enumerate(standing.awaited.items()):
        batch, texts = inputs.as_batch(), {}
        parts = {"rows": batch.row, "actions": action if row is None else [action], "live": live}
        for at, leaf in enumerate(trees.leaves(batch.observed(None))):
            if not leaf.dtype.hasobject:
                parts[str(at)] = leaf
            elif all(isinstance(item, str) for item in leaf):
                texts[str(at)] = [text.encode(errors="surrogatepass").hex() for text in leaf]
            else:
                raise InvalidInput(
                    "save_state: an outcome is awaited for an observation that is neither numbers "
                    "nor text; save after observe"
                )
        arrays |= {f"awaited.{number}.{k}": np.array(v) for k, v in parts.items() if v is not None}
        calls.append({"single": row is not None, "texts": texts})
    return calls


def _await(standing: Standing, blueprint: Blueprint, arrays: Arrays, calls: list[Facts]) -> None:
    spaces = blueprint.spaces
    for number, call in enumerate(calls):
        own, texts = f"awaited.{number}.", call["texts"]
        rows, actions = arrays[f"{own}rows"], arrays[f"{own}actions"]
        leaves = (
            [bytes.fromhex(text).decode(errors="surrogatepass") for text in texts[at]]
            if at in texts
            else arrays[own + at]
            for at in map(str, range(len(leaves_of(spaces.observations.space))))
        )
        seen = spaces.observations.many(from_leaves(spaces.observations.space, leaves), len(rows))
        batch = Batch(spaces, seen, actions, rows)
        batch.clock = standing.clock
        if call["single"]:
            (case,) = batch.cases(np.zeros(1, int))
            standing.awaited[case.row] = case, case.proposal, None
        else:
            standing.awaited[None] = batch, actions, arrays.get(f"{own}live")


def _key(name: str) -> str:
    """Return a constraint's name with no dot in it, and in ASCII."""
    return json.dumps(name)[1:-1].replace(".", "\\u002e")


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(plain(value)).encode()).hexdigest()[:16]
