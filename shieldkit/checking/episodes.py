"""One seeded episode under a shield, and what went wrong in it."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium as gym

from shieldkit.decision import Decision
from shieldkit.envs.factory import make_env
from shieldkit.errors import (
    ConfigError,
    InvalidInput,
    NoSafeAction,
    ShieldError,
    ShieldWarning,
    UnsafeSetup,
    WrongModel,
    blame,
)
from shieldkit.rollout import rollout
from shieldkit.spaces import observation_set, trees
from shieldkit.spaces.names import Names
from shieldkit.spaces.numbers import show
from shieldkit.stats import count_harms
from shieldkit.wrappers import ShieldWrapper, Step, wrap
from shieldkit.wrappers.views import as_vector

#: The kinds of trouble, gravest first.
KINDS = ("violation", "unsafe_start", "dead_end", "model_error", "fault")


class Trouble(NamedTuple):
    """Something that went wrong: its `kind`, the `step` counted from 0, and a `message`."""

    kind: str
    step: int
    message: str


@dataclass
class Episode:
    """What happened in one episode, as a replay returns it.

    Attributes:
        start: The first observation.
        proposals: What the policy proposed at each step.
        decisions: What the shield made of each proposal.
        steps: What the environment did. A refused proposal has a decision and no step.
        troubles: What went wrong. It is empty if nothing did.
        harms: How many steps had each named harm.
    """

    seed: int
    start: Any = None
    proposals: list[Any] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    troubles: list[Trouble] = field(default_factory=list)
    harms: Counter[str] = field(default_factory=Counter)
    names: Names = field(kw_only=True, repr=False, compare=False)


@contextmanager
def shielded(env: Any, constraints: Any, options: dict[str, Any]) -> Iterator[ShieldWrapper]:
    """Yield the environment under a live shield that logs only where `options` say so.

    An environment that is made here from an id is closed here too.
    """
    with ExitStack() as stack:
        if isinstance(env, str):
            env = stack.enter_context(closing(make_env(env)))
        if not isinstance(as_vector(env), gym.Env):
            raise ConfigError(
                "check needs a single Gymnasium Env or its id, so that each episode can be "
                f"replayed from its seed; received {show(env)}"
            )
        if env.has_wrapper_attr("shield"):
            raise ConfigError("the environment has a shield already; give check the bare one")
        wrapped = wrap(env, constraints, **{"audit": None, **options, "shadow": False})
        with wrapped.shield:
            yield wrapped


def play(
    env: ShieldWrapper,
    policy: Callable[[Any], Any],
    seed: int,
    limit: int,
    until: Callable[[Step], bool] | None = None,
) -> Episode:
    """Play until the episode ends, the shield raises, `limit` steps are taken, or `until` says."""
    episode = Episode(seed, names=env.shield.names)

    def propose(observation: Any) -> Any:
        if not episode.proposals:
            episode.start = trees.copy(observation)
        proposal = policy(observation)
        episode.proposals.append(trees.copy(proposal))
        return proposal

    propose.reset = getattr(policy, "reset", None)  # type: ignore[attr-defined]
    with _shield_warnings() as warned:
        watch = _Watch(env, episode, warned)
        try:
            for step in rollout(env, propose, limit, seed):
                watch.stepped(step)
                if step.terminated or step.truncated or (until is not None and until(step)):
                    break
        except ShieldError as error:
            undecided = len(episode.proposals) == len(episode.steps)
            if undecided or isinstance(error, InvalidInput | UnsafeSetup):
                raise  # a mistake of the policy's, or of the set-up
            watch.raised(error)
        except Exception as error:
            place = f"the environment, {len(episode.steps)} steps after reset(seed={seed}),"
            raise blame(place, error)  # noqa: B904 (`blame` sets the cause)
    return episode


class _Watch:
    """Turns what the environment and the shield do into an episode's troubles."""

    def __init__(self, env: ShieldWrapper, episode: Episode, warned: list[str]) -> None:
        self.env, self.episode, self.warned = env, episode, warned
        self.model_errors = env.shield.stats.model_errors

    def stepped(self, step: Step) -> None:
        decision = self.env.decision
        assert decision is not None
        self._decided(decision)
        if decision.error is not None:
            self._unverified(decision.error, "; the fallback was executed")
        if failure := self.env.violation_error:
            self.warned[:] = [text for text in self.warned if str(failure) not in text]
            self._note("fault", str(failure))
        elif step.info["shield"].get("violation"):
            names, harms = self.env.shield.names, self.env.harms
            count_harms(self.episode.harms, harms)
            self._note(
                "violation",
                f"{', '.join(harms)}{': ' * bool(harms)}action {names.acted(step.action)} "
                f"({decision.status.name.lower()}) led from {names.observed(step.observation)} to "
                f"{names.observed(step.next_observation)}, with reward {step.reward:g}",
            )
        # The shield words only the first failure of each component, in a warning.
        wrong = [text for text in self.warned if "wrong model" in text]
        if self.env.shield.stats.model_errors > self.model_errors:
            self.model_errors = self.env.shield.stats.model_errors
            self._note("model_error", "; ".join(wrong))
        if decision.error is None:
            for text in self.warned:
                if text not in wrong:
                    self._note("fault", text)
        self.warned.clear()
        self.episode.steps.append(step)

    def raised(self, error: ShieldError) -> None:
        decision = error.decision or self.env.decision
        assert isinstance(decision, Decision)
        self._decided(decision)
        self._unverified(error, "")

    def _decided(self, decision: Decision) -> None:
        if not self.episode.decisions and not trees.has_nan(self.episode.start):
            self._judge_start()
        self.episode.decisions.append(decision)

    def _judge_start(self) -> None:
        """A constraint may allow actions at a start from which it can promise nothing."""
        start = observation_set(self.env.observation_space).one(self.episode.start)
        for constraint in self.env.shield.constraints:
            label = f"constraint {constraint.name!r}"
            try:
                why = constraint.unsafe_start(trees.copy(start))
            except Exception as error:
                self._note("fault", str(blame(label, error)))
                continue
            if why:
                where = self.env.shield.names.observed(start)
                self._note("unsafe_start", f"at observation {where}, {label}: {why}")
                return

    def _unverified(self, error: ShieldError, sequel: str) -> None:
        if isinstance(error, WrongModel):
            return  # the step that contradicted the model has been noted
        if not isinstance(error, NoSafeAction):
            self._note("fault", f"{error}{sequel}")
        elif self.episode.steps:
            self._note("dead_end", f"{error}{sequel}")
        elif all(trouble.kind != "unsafe_start" for trouble in self.episode.troubles):
            self._note("unsafe_start", f"{error}{sequel}")

    def _note(self, kind: str, message: str) -> None:
        self.episode.troubles.append(Trouble(kind, len(self.episode.steps), message))


@contextmanager
def _shield_warnings() -> Iterator[list[str]]:
    """Collect the texts of `ShieldWarning`s. Other warnings are shown as usual."""
    texts: list[str] = []
    with warnings.catch_warnings():
        warnings.simplefilter("always", ShieldWarning)
        usual = warnings.showwarning

        def sort(message: Any, category: type[Warning], *place: Any, **more: Any) -> None:
            if issubclass(category, ShieldWarning):
                texts.append(str(message))
            else:
                usual(message, category, *place, **more)

        warnings.showwarning = sort
        yield texts
