"""Logged values by the names that their run's start record gives."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from shieldkit.audit.encoding import Record
from shieldkit.audit.read.phrases import brief, mapping
from shieldkit.rules.words.rule import Rule
from shieldkit.spaces.labels import Label, describe
from shieldkit.spaces.numbers import numbers

#: The classes under which a rule in words is logged.
RULE_CLASSES = ("BoundRule", "ParameterisedRule")


@dataclass(frozen=True)
class Naming:
    """A run's names. A start record may have been edited, so what does not fit is left out."""

    observation: tuple[Label, ...] = ()
    action: tuple[Label, ...] = ()
    parameters: tuple[tuple[Label, Any], ...] = ()

    @classmethod
    def of(cls, start: Record | None) -> Naming:
        names = mapping(start and start.get("names"))
        observed, acted, parameters = (
            [
                (Label(str(row["name"]), str(row.get("unit", "")), tuple(place)), row.get("value"))
                for row in map(mapping, rows if isinstance(rows, list) else [])
                if "name" in row and isinstance(place := row.get("place", []), list)
            ]
            for rows in map(names.get, ("observation", "action", "parameters"))
        )
        labels = (tuple(label for label, _ in side) for side in (observed, acted))
        return cls(next(labels), next(labels), tuple(parameters))

    def observed(self, observation: Any) -> str:
        return describe(self.observation, observation, brief)

    def acted(self, action: Any) -> str:
        return describe(self.action, action, brief)

    def settings(self) -> str:
        """Return the parameters, or an empty string if there are none."""
        return ", ".join(describe([label], value, brief)[1:-1] for label, value in self.parameters)


def logged_options(start: Record) -> dict[str, Any]:
    """Return the options of `Shield` that give another shield a run's names."""
    naming, names = Naming.of(start), mapping(start.get("names"))
    options = {
        "observation_names": naming.observation,
        "action_names": naming.action,
        "parameters": logged_parameters(start),
        "step_seconds": names.get("step_seconds"),
    }
    first = {"initial": numbers(names["initial"], None, "initial")} if "initial" in names else {}
    return {key: value for key, value in options.items() if value} | first


def logged_parameters(start: Record, without: Collection[str] = ()) -> dict[str, Any]:
    """Return a run's parameters as `Shield` takes them, without those of these names."""
    kept = ((p, value) for p, value in Naming.of(start).parameters if p.name not in without)
    return {f"{p.name} [{p.unit}]": _numbers(value) for p, value in kept}


def logged_rule(entry: Record) -> Rule | None:
    """Return the rule in words that an entry of a run's constraints stands for, if it is one."""
    settings = mapping(entry.get("settings"))
    if entry.get("class") not in RULE_CLASSES or "holds" not in settings:
        return None
    return Rule(settings["holds"], settings.get("when"), entry["name"])


def _numbers(value: Any) -> Any:
    if isinstance(value, list):
        return [_numbers(item) for item in value]
    return float(value) if value in ("Infinity", "-Infinity") else value
