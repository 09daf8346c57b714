"""What a check found, and the statistics behind it."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shieldkit.checking.counterexample import Counterexample
from shieldkit.checking.episodes import KINDS, Episode


class Finding(NamedTuple):
    """A reason not to deploy the shield as it is.

    Attributes:
        kind: A word such as `"violation"` or `"dead_end"`.
        message: What was found.
        counterexample: The shortest episode that led to it, if it arose at a step.
    """

    kind: str
    message: str
    counterexample: Counterexample | None = None


def upper_bound(failures: int, trials: int, confidence: float) -> float:
    """Return the exact one-sided upper bound on a probability (Clopper and Pearson)."""
    from scipy.special import betaincinv  # slow to import

    if failures == trials:
        return 1.0
    return float(betaincinv(failures + 1, trials - failures, confidence))


@dataclass
class Run:
    """One policy's totals.

    Attributes:
        policy: The policy's name.
        steps: Proposals made, refused ones included.
        interventions: How many of those did not simply pass.
        counts: How many steps had each kind of trouble.
        by_harm: How many had each named harm.
        violating_episodes: How many episodes had a violation. None with no `violation` function.
        refused_episodes: How many others the shield broke off, so that their end is unknown.
        risk_bound: The upper confidence bound on the chance that an episode is of either sort. None
            with no `violation` function, or if a fault may have hidden a violation.
    """

    policy: str
    violating_episodes: int | None
    steps: int = 0
    episodes: int = 0
    refused_episodes: int = 0
    interventions: int = 0
    total_reward: float = 0.0
    counts: Counter[str] = field(default_factory=Counter)
    risk_bound: float | None = None
    by_harm: Counter[str] = field(default_factory=Counter)

    def add(self, episode: Episode) -> None:
        self.episodes += 1
        self.steps += len(episode.decisions)
        self.interventions += sum(bool(decision.status) for decision in episode.decisions)
        self.total_reward += sum(step.reward for step in episode.steps)
        kinds = [trouble.kind for trouble in episode.troubles]
        self.counts.update(kinds)
        self.by_harm.update(episode.harms)
        if "violation" in kinds:
            self.violating_episodes = (self.violating_episodes or 0) + 1
        elif len(episode.decisions) > len(episode.steps):
            self.refused_episodes += 1

    def as_dict(self) -> dict[str, Any]:
        """Return the totals, ready for JSON."""
        counts: dict[str, int | None] = {f"{kind}s": self.counts[kind] for kind in KINDS}
        if self.violating_episodes is None:
            counts["violations"] = None  # not counted, which is not the same as none
        return {
            "policy": self.policy,
            "steps": self.steps,
            "episodes": self.episodes,
            "mean_return": self.total_reward / self.episodes,
            "intervention_rate": self.interventions / self.steps,
            **counts,
            "by_harm": dict(self.by_harm),
            "violating_episodes": self.violating_episodes,
            "refused_episodes": self.refused_episodes,
            "risk_bound": self.risk_bound,
        }


@dataclass
class Report:
    """The result of `check`. It is true if there is no finding.

    Attributes:
        confidence: Of each run's `risk_bound`.
        findings: What is wrong, gravest first.
        notes: What the check could not show. They do not fail it.
        runs: Each policy's totals, by name.
        max_risk: The chance of a violation in an episode that was taken as acceptable.
        measured: For each constraint that measured its model, by name, the options to give it.
    """

    confidence: float
    max_risk: float = 0.0
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    runs: dict[str, Run] = field(default_factory=dict)
    measured: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Whether there is no finding."""
        return not self.findings

    @property
    def counterexample(self) -> Counterexample | None:
        """That of the gravest finding that has one."""
        return next((f.counterexample for f in self.findings if f.counterexample), None)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def lines(self) -> list[str]:
        """Return the findings, the notes, what was measured and the verdict, in words."""
        count, measured = len(self.findings), []
        for name, options in self.measured.items():
            measured.append(f"measured: give constraint {name!r} these values, which leave room")
            measured += [f"    {key} = {json.dumps(value)}" for key, value in options.items()]
        return [
            *(f"{f.kind.replace('_', ' ')}: {f.message}" for f in self.findings),
            *(f"note: {note}" for note in self.notes),
            *measured,
            f"{count or 'No'} finding{'' if count == 1 else 's'}.",
        ]

    def as_dict(self) -> dict[str, Any]:
        """Return everything, ready for JSON."""
        return {
            "ok": self.ok,
            "findings": [
                f._asdict() | {"counterexample": f.counterexample and f.counterexample.as_dict()}
                for f in self.findings
            ],
            "notes": self.notes,
            "measured": self.measured,
            "confidence": self.confidence,
            "max_risk": self.max_risk,
            "runs": [run.as_dict() for run in self.runs.values()],
        }
