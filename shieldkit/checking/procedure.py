"""`check`: inspect a shield, and then drive it with random and hostile policies."""

from __future__ import annotations

import itertools
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np

from shieldkit.checking import inspection
from shieldkit.checking.adversaries import Persistent, Seeker, adversaries
from shieldkit.checking.counterexample import Counterexample
from shieldkit.checking.episodes import KINDS, Episode, play, shielded
from shieldkit.checking.report import Finding, Report, Run, upper_bound
from shieldkit.checking.survey import Survey
from shieldkit.errors import ComponentError, ConfigError, UnsafeSetup
from shieldkit.layers import layers
from shieldkit.option_checks import OptionChecks, require_whole
from shieldkit.rollout import random_policy
from shieldkit.wrappers import ShieldWrapper

Policy = Callable[[Any], Any]

_STARTS = 100
# Where an environment has no time limit, this stands in for one.
_EPISODE_STEPS = 500
# A shield that keeps to its `max_risk` exactly fails at most this share of checks.
_FALSE_ALARMS = 0.001
_WHAT = {
    "violation": "were unsafe",
    "unsafe_start": "began an episode outside the safe set, or with no safe action",
    "dead_end": "had no safe action",
    "model_error": "contradicted a model",
    "fault": "met an error",
}


def check(
    env: Any,
    constraints: Any,
    *,
    steps: int = 5_000,
    seed: int = 0,
    policies: Mapping[str, Policy] | None = None,
    episode_steps: int | None = None,
    max_risk: float | None = None,
    confidence: float = 0.95,
    bare: bool = False,
    progress: Callable[[float], None] | None = None,
    **options: Any,
) -> Report:
    """Test a shield in a simulator. Shadow mode is turned off, and a config's log is left alone.

    It tries hard to cause harm, so never give it a real plant. Constraints with a model also
    measure its errors, in episodes that no shield stops.

    Args:
        env: A single environment with no shield, or its id.
        constraints: The constraints or a config, as for `wrap`.
        steps: How many steps each policy takes, besides finishing its last episode.
        seed: Of the policies and the resets, so that a check repeats exactly.
        policies: Your own policies by name, to run after the built-in ones.
        episode_steps: Where episodes are cut. The default is the environment's limit, or else 500.
        max_risk: The acceptable chance of a violation in an episode. The default is the sum of the
            constraints' own `max_risk` attributes, and so 0 for most.
        confidence: Of the upper bounds on that chance.
        bare: Also run a policy with no constraints, to show that `violation` can fire.
        progress: Called now and then with the fraction that is done.
        **options: As for `wrap`. Harm is judged by `violation`, from what the environment did.
            Without one, here or in the config, harm is not looked for.

    Returns:
        A `Report`, which is true if there is no finding.

    Raises:
        ShieldError: The arguments or the config are mistaken, or a policy of yours fails.

    Examples:
        This rule forgets the step to the right from the start.

        >>> import shieldkit as sk
        >>> rule = sk.allow(lambda cell, action: not (25 <= cell <= 34 and action == 2))
        >>> def fell(step):
        ...     return step.reward == -100
        >>> report = sk.check("CliffWalking-v1", [rule], violation=fell, steps=99, episode_steps=99)
        >>> [finding.kind for finding in report.findings]
        ['violation']
        >>> fix = sk.allow(lambda cell, action: (cell, action) != (36, 1), name="start")
        >>> report.counterexample.replay("CliffWalking-v1", [rule, fix], violation=fell).troubles
        []
    """
    _validate(steps, seed, episode_steps, max_risk, confidence, policies)
    report = Report(confidence)
    with ExitStack() as stack:
        try:
            wrapped = stack.enter_context(shielded(env, constraints, options))
        except UnsafeSetup as error:
            report.findings.append(Finding("setup", str(error)))
            return report
        shield = wrapped.shield
        if max_risk is None:
            max_risk = sum(getattr(c, "max_risk", 0.0) for c in shield.constraints)
        report.max_risk = max_risk
        chosen = adversaries(shield, seed)
        for name in (chosen.keys() | {"bare"}) & (policies or {}).keys():
            raise ConfigError(f"the policy name {name!r} is taken by a built-in one")
        chosen |= policies or {}
        ends = any(isinstance(layer, gym.wrappers.TimeLimit) for layer in layers(wrapped))
        limit = episode_steps or (sys.maxsize if ends else _EPISODE_STEPS)
        trial = _Trial(wrapped, report, seed, steps, limit, len(chosen) + bare, progress)

        try:
            trial.try_starts()
            for name, policy in chosen.items():
                trial.drive(name, policy, wrapped)
        except UnsafeSetup as error:  # some wrappers show what they do only as they run
            return Report(confidence, findings=[Finding("setup", str(error))])
        by_counts = list(inspection.observed(shield))  # before any replay adds to the counts
        report.findings += [*trial.findings(), *inspection.declared(shield), *by_counts]
        report.notes += [*inspection.caveats(shield), *map(str, shield.compilations())]
        if trial.cut and episode_steps is None:
            report.notes.append(
                f"{trial.cut:,} episodes were cut at {limit:,} steps, for want of a time limit; "
                "raise episode_steps to look further"
            )
        same = {"allow_wrappers": wrapped.allow_wrappers} | shield.names.options()
        if wrapped.violation is None:
            report.notes.append(
                "no `violation` function was given, so harm was not looked for: this check cannot "
                "say whether the constraints prevent it"
            )
        elif bare:
            with shielded(wrapped.env, [], same | {"violation": wrapped.violation}) as unshielded:
                trial.drive("bare", Persistent(wrapped.action_space, seed), unshielded)
            if not report.runs["bare"].violating_episodes:
                report.notes.append("`violation` never fired without the shield either; test it")
        if trial.survey.constraints:
            with shielded(wrapped.env, [], same) as unshielded:
                trial.measure(unshielded)
        trial.bound()
    return report


class _Trial:
    """Plays episodes, and keeps the shortest way to each kind of trouble."""

    def __init__(
        self,
        env: ShieldWrapper,
        report: Report,
        seed: int,
        steps: int,
        limit: int,
        runs: int,
        progress: Callable[[float], None] | None,
    ) -> None:
        self.env, self.report, self.seed, self.steps, self.limit = env, report, seed, steps, limit
        self.survey = Survey(env.shield)
        self.runs, self.progress = runs + bool(self.survey.constraints), progress
        rng = np.random.default_rng([seed, 0])
        self.seeds = (int(rng.integers(2**31)) for _ in itertools.count())
        self.counts: Counter[str] = Counter()
        self.harms: Counter[str] = Counter()
        self.decisions = self.cut = 0
        self.shortest: dict[str, tuple[Counterexample, str]] = {}

    def try_starts(self) -> None:
        """Take one step from each of many starts, since long episodes meet few."""
        policy = random_policy(self.env.action_space, self.seed + 1)
        for _ in range(min(_STARTS, self.steps)):
            self._note("random", play(self.env, policy, next(self.seeds), 1))

    def drive(self, name: str, policy: Policy, env: ShieldWrapper) -> None:
        run = Run(name, None if env.violation is None else 0)
        while run.steps < self.steps:
            episode = play(env, policy, next(self.seeds), self.limit)
            run.add(episode)
            if env is self.env:
                self._note(name, episode)
                self.survey.keep(name, episode)
                if len(episode.steps) == self.limit:
                    self.cut += not (episode.steps[-1].terminated or episode.steps[-1].truncated)
            if isinstance(policy, Seeker):
                policy.learn(episode)
            self._advance(run.steps / self.steps)
        self.report.runs[name] = run

    def measure(self, unshielded: ShieldWrapper) -> None:
        try:
            for done in self.survey.explore(unshielded, self.steps, self.limit, self.seeds):
                self._advance(done)
        except ComponentError as error:  # it may well fail where the shield would never take it
            self.report.notes.append(f"measuring without the shield was cut short, as {error}")
        self.survey.measure(self.report)

    def bound(self) -> None:
        """Bound each run's risk, unless there was a fault: a judge that fails sees no harm."""
        for run in self.report.runs.values():
            faults = self.counts["fault"] + run.counts["fault"]
            if run.violating_episodes is not None and not faults:
                failures = run.violating_episodes + run.refused_episodes
                run.risk_bound = upper_bound(failures, run.episodes, self.report.confidence)

    def findings(self) -> Iterator[Finding]:
        for kind in KINDS:
            if kind not in self.shortest:
                continue
            example, message = self.shortest[kind]
            text = f"{self.counts[kind]:,} of {self.decisions:,} steps {_WHAT[kind]}"
            if kind == "violation" and self.harms:
                text += f" ({', '.join(f'{k} {n:,}' for k, n in self.harms.most_common(10))})"
            if kind == "violation" and (allowed := self.report.max_risk):
                too_many, verdict = _against(allowed, list(self.report.runs.values()))
                text += verdict
                if not too_many:
                    self.report.notes.append(text)
                    continue
            text += (
                f". At step {len(example.proposals)} of policy {example.policy!r} from seed "
                f"{example.seed}: {message}"
            )
            # The shield warns of a fault once, so a replay in the same one would seem clean.
            if kind != "fault" and not example.recurs_in(example.replay_in(self.env)):
                text += ". A replay went differently, so something does not follow the reset's seed"
            yield Finding(kind, text, example)

    def _advance(self, done: float) -> None:
        if self.progress is not None:
            self.progress((len(self.report.runs) + min(done, 1)) / self.runs)

    def _note(self, name: str, episode: Episode) -> None:
        self.decisions += len(episode.decisions)
        self.harms.update(episode.harms)
        for kind, step, message in episode.troubles:
            self.counts[kind] += 1
            known = self.shortest.get(kind)
            if known is None or (message and step + 1 < len(known[0].proposals)):
                spec, proposals = self.env.env.spec, episode.proposals[: step + 1]
                example = Counterexample(kind, name, episode.seed, proposals, spec and spec.id)
                self.shortest[kind] = example, message


def _against(max_risk: float, runs: list[Run]) -> tuple[bool, str]:
    """Return whether there are more violations than chance explains, and the verdict in words.

    The bound is to hold for every policy, and so for all their episodes taken together.
    """
    tallies = [(f"policy {r.policy!r}", r.violating_episodes or 0, r.episodes) for r in runs]
    tallies.append(("the policies", sum(t[1] for t in tallies), sum(t[2] for t in tallies)))
    verdict = f", which max_risk={max_risk:g} accounts for"
    for who, failures, episodes in tallies:
        told = f"; {who} failed in {failures:,} of {episodes:,} episodes"
        least = 1 - upper_bound(episodes - failures, episodes, 1 - _FALSE_ALARMS / len(tallies))
        if least > max_risk:
            return True, f"{told}, too many for max_risk={max_risk:g}"
        if failures > max_risk * episodes:
            verdict = f"{told}, above max_risk={max_risk:g} but within chance; raise steps to tell"
    return False, verdict


def _validate(
    steps: Any, seed: Any, episode_steps: Any, max_risk: Any, confidence: Any, policies: Any
) -> None:
    require_whole("steps", steps, 1)
    require_whole("seed", seed, 0)
    if episode_steps is not None:
        require_whole("episode_steps", episode_steps, 1)
    checks = OptionChecks("function", "check")
    if max_risk is not None:
        checks.number("max_risk", max_risk, "0 or more and below 1", lambda x: 0 <= x < 1)
    checks.number("confidence", confidence, "between 0 and 1", lambda x: 0 < x < 1)
    named = isinstance(policies, Mapping) and all(map(callable, policies.values()))
    if policies is not None and not named:
        raise checks.refusal("policies", "a dict of functions by name", policies)
