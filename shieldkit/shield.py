"""The shield: it lets safe actions through, replaces unsafe ones, and records why."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Set
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from shieldkit.allocator import LARGE_BATCH, keep_freed_memory
from shieldkit.arguments import checked_row, checked_rows, checked_seed, listed
from shieldkit.audit.encoding import plain
from shieldkit.audit.redaction import redacted
from shieldkit.constraint import Constraint, Context
from shieldkit.correction.corrector import Corrector
from shieldkit.correction.masks import safe_mask
from shieldkit.correction.projector import Projector, RiskScorer
from shieldkit.decision import Decision, Decisions, unpack
from shieldkit.errors import ConfigError, InvalidInput, ShieldError
from shieldkit.guard import Guard
from shieldkit.kernel.gate import Gate
from shieldkit.kernel.inputs import Batch, Case
from shieldkit.layers import single_spaces
from shieldkit.running.operation import Operation
from shieldkit.running.setup import Setup
from shieldkit.running.timed_gate import TimedGate, checked_deadline
from shieldkit.spaces import DiscreteActions, action_set, observation_set, tensors, trees
from shieldkit.spaces.names import Names
from shieldkit.spaces.numbers import numbers, show
from shieldkit.spaces.trees import Array
from shieldkit.stats import Stats
from shieldkit.tracing.reports import Compilation

if TYPE_CHECKING:
    from shieldkit.config.shield_config import ShieldConfig


class Shield(Operation):
    """Lets a safe proposal through untouched, and replaces an unsafe one with a safe action.

    Several threads may share a shield, each with its own `row`. It decides one call at a time.

    Args:
        observation_space: Any Gymnasium space; for a vector environment, the single space.
        action_space: `Discrete`, `MultiDiscrete`, `MultiBinary`, `Box`, or a `Dict` or `Tuple` of
            these.
        constraints: Every released action satisfies all of them, unless it is the fallback. Those
            in `sk.soft` give way where they must.
        projector: Picks the replacement: an object, or a built-in's name. The default follows the
            action space, unless a constraint brings its own.
        scorers: Rank the safe replacements.
        fallback: What to release when nothing can be verified: an action, a function of the
            observation, or `"least_unsafe"`. With None, the shield raises instead.
        audit: Where to log: a path, a logger, or an `Audit` with options.
        shadow: Always release the proposal, and only report what would have happened.
        seed: Seeds the draw among equally good replacements, together with `reset`'s seed.
        env: The environment, for components that read from it. The shield does not keep it.
        metadata: Anything to note in the log's start record.
        observation_names: A name for each element, with any unit, as in `["soc [%]", "load [kW]"]`.
            `Dict` keys are names already. Rules, errors and the audit tools use them.
        action_names: The same for the action.
        parameters: Numbers that rules refer to by name, as in `{"cap": 80}`.
        step_seconds: How long a step lasts, so that a rule's window may be a duration.
        initial: The action before an episode's first: by name, as in `{"power": 30}`, or whole.
        deadline: The seconds that one call may take. A search is stopped in time, and the best
            action that it has verified is released.
        history: How many of the latest steps to keep for timing rules that `update` adds. With
            rules in words, the default is twice their longest window, and at least 1,024.

    Attributes:
        names: The names, units and parameters that it was given.

    Examples:
        >>> import shieldkit as sk
        >>> from gymnasium.spaces import Discrete
        >>> edge = sk.allow(lambda obs, action: not (obs == 36 and action == 1), name="edge")
        >>> shield = sk.Shield(Discrete(48), Discrete(4), [edge])
        >>> decision = shield.filter(36, 1, values=[0.5, 0.9, 0.1, 0.2])
        >>> decision.action, decision.status.name, decision.reasons
        (0, 'CORRECTED', (Reason(constraint='edge', cost=1.0),))
        >>> shield.mask(36).tolist()
        [True, False, True, True]
        >>> shield.filter_batch([36, 24], [1, 1]).replaced.tolist()
        [True, False]
    """

    # Whether a wrapper adds its environment's own mask, or None until a reset shows. Export asks.
    _env_masks: bool | None = False

    def __init__(
        self,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        constraints: Iterable[Constraint] | Constraint,
        projector: Projector | str | None = None,
        scorers: Iterable[RiskScorer | str] = (),
        fallback: Any = None,
        audit: Any = None,
        shadow: bool = False,
        *,
        seed: int = 0,
        env: Any = None,
        metadata: Mapping[str, Any] | None = None,
        observation_names: Any = None,
        action_names: Any = None,
        parameters: Mapping[str, Any] | None = None,
        step_seconds: float | None = None,
        initial: Any = None,
        deadline: float | None = None,
        history: int | None = None,
    ) -> None:
        if not isinstance(shadow, bool | np.bool_):
            raise ConfigError(f"shadow must be True or False; received {show(shadow)}")
        self.observation_space = observation_space
        self.action_space = action_space
        sides = observation_set(observation_space), action_set(action_space)
        said = observation_names, action_names, parameters, step_seconds, initial
        self.names = Names(observation_space, action_space, *said)
        self.observations, self.actions = sides
        seed, timed = checked_seed(seed, ConfigError), checked_deadline(deadline)
        values = self.names.parameters.in_force
        components = listed(constraints), projector, listed(scorers), fallback
        noted = redacted(plain(metadata or {}))
        setup = Setup(*components, bool(shadow), noted, values, history).beside(env)
        blueprint = setup.bind(Context(*sides, names=self.names), values, env, {})
        gate = Gate(blueprint, seed) if timed is None else TimedGate(blueprint, seed, timed)
        gate.standing.keep_history(setup.history_for(blueprint))
        fixed = {"shadow": shadow, "seed": seed, "deadline": timed, "history": history}
        super().__init__(gate, setup, fixed)
        if audit is not None:
            from shieldkit.audit.write.recorder import Recorder  # loads structlog

            gate.log = log = Recorder(audit, blueprint, gate.standing.clock, env, noted, fixed)
            gate.write(log.start)

    @classmethod
    def from_config(
        cls, config: str | os.PathLike[str] | ShieldConfig, env: Any, **options: Any
    ) -> Self:
        """Build the shield that a config file describes, for an environment. `options` win."""
        from shieldkit.config.shield_config import as_config

        return cls(*single_spaces(env), env=env, **as_config(config).options(env, options))

    @property
    def stats(self) -> Stats:
        """The running counts of its decisions."""
        return self._gate.stats

    @property
    def audit_head(self) -> str | None:
        """The last logged record's run, number and hash, to keep elsewhere for `audit.verify`."""
        return None if self._gate.log is None else self._gate.log.head

    @property
    def deadline(self) -> float | None:
        return self._gate.deadline if isinstance(self._gate, TimedGate) else None

    @property
    def shadow(self) -> bool:
        return self._gate.blueprint.shadow

    @property
    def constraints(self) -> tuple[Constraint, ...]:
        """The constraints as bound to this shield."""
        return tuple(constraint.source for constraint in self._gate.blueprint.constraints)

    @property
    def projector(self) -> Projector:
        return cast(Corrector, self._gate.blueprint.corrector).projector

    @property
    def harmless_outcomes(self) -> Set[tuple[int, int, int, float, bool]]:
        """The outcomes that constraints have let pass for good, so that `observe` can be skipped.

        Each is an observation, an action, the next observation, the reward and `done`. The set
        grows as the shield runs. It stays empty if every outcome is to be logged.
        """
        log = self._gate.log
        return frozenset() if log is not None and log.every_step else self._gate.monitors.harmless

    def filter(
        self,
        observation: Any,
        action: Any,
        *,
        values: ArrayLike | None = None,
        metric: ArrayLike | None = None,
        mask: Any = None,
        commit: bool = True,
        row: int | None = None,
        draw: float | None = None,
    ) -> Decision:
        """Decide one proposal.

        Args:
            observation: What the policy saw.
            action: What the policy proposes.
            values: Q-values or logits for discrete actions. The best safe one replaces it.
            metric: For a `Box`, the matrix M in the distance `d @ M @ d`, or its diagonal.
            mask: The environment's own action mask, enforced like a constraint.
            commit: If False, nothing is logged, counted or remembered.
            row: Which environment this is, when one shield serves several.
            draw: A number in [0, 1) in place of the seeded draw, to replay a logged decision.

        Raises:
            ShieldError: Nothing could be verified and no fallback is declared, the arguments are
                wrong, or the log cannot be written.
        """
        actions = self.actions
        if mixed := actions.mixed:
            action = actions.flatten(action, None, "the action")
        case = Case(
            self._spaces,
            self.observations.one(observation),
            actions.parse_one(action, "the action"),
        )
        if values is not None:
            case.values = actions.parse_values(values, None)
        if metric is not None:
            case.metric = actions.parse_metric(metric, None)
        if mask is not None:
            case.mask = actions.parse_mask(mask, None)
        if draw is not None:
            if not 0 <= numbers(draw, (), "draw") < 1:
                raise InvalidInput(f"draw must be in [0, 1); received {show(draw)}")
            case.draw = float(draw)
        if row is not None:
            case.row = checked_row(row)
        decision: Decision = (
            self._release(case, commit) if mixed else self._gate.release(case, commit)
        )
        return decision

    def filter_batch(
        self,
        observations: Any,
        actions: Any,
        *,
        values: ArrayLike | None = None,
        metric: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        commit: bool = True,
        rows: ArrayLike | None = None,
    ) -> Decisions:
        """Decide a batch, as `filter` does for each row. If one row is refused, the call raises.

        Every argument has the rows on its first axis, though one `metric` may serve them all. A
        batch of dicts is a dict of arrays, as in Gymnasium. Given torch tensors, it returns tensors
        on their device.

        Row i is environment i, unless `rows` gives each row's number. If a constraint keeps state,
        calls without `rows` must have the same size until `reset()`.
        """
        space = self.actions
        size = space.batch_size(actions)
        if size >= LARGE_BATCH:
            keep_freed_memory()
        seen = self.observations.many_in_place(observations, size)
        batch = Batch(
            self._spaces,
            seen,
            space.flatten(actions, size, "the actions"),
            checked_rows(rows, size),
        )
        if values is not None:
            batch.values = space.parse_values(values, size)
        if metric is not None:
            batch.metric = space.parse_metric(metric, size)
        if mask is not None:
            batch.mask = space.parse_mask(mask, size)
        decisions: Decisions = (self._release if space.mixed else self._gate.release)(batch, commit)
        if (device := trees.device_of(observations) or trees.device_of(actions)) is not None:
            decisions.move(device)
        return decisions

    def rehearse(self, observation: Any, action: Any, **options: Any) -> Decision:
        """As `filter(commit=False)`, but also try whether every state could follow the result.

        If one could not, return what a committed call would then have decided. Nothing is stored.
        """
        gate = self._gate
        with gate.lock:
            decision = self.filter(observation, action, commit=False, **options)
            chosen = decision.would_execute if self.shadow else decision.action
            if chosen is None or not gate.monitors.committers:
                return decision
            case = self._executed(observation, chosen, options.get("row"))
            gate.standing.locate(case)
            failure = gate.monitors.after_commit(case, case.proposal)[1].get(0)
            if failure is None or case.row in gate.standing.doubts:
                return decision
            try:
                gate.standing.doubts[case.row] = failure
                return self.filter(observation, action, commit=False, **options)
            finally:
                del gate.standing.doubts[case.row]

    def mask(
        self,
        observation: Any,
        *,
        mask: Any = None,
        rows: ArrayLike | None = None,
        batched: bool | None = None,
        best: bool = False,
    ) -> Array:
        """Return which discrete actions the hard constraints allow, for one row or a batch.

        Index i on an axis is that axis's action `start + i`. `MultiDiscrete` gives a joint mask of
        shape `nvec`, and `MultiBinary(n)` one of n axes of 2. An action with a NaN cost is unsafe.
        Any other fault raises, or with a fallback allows nothing.

        Args:
            observation: One observation, or a batch.
            mask: The environment's own action mask.
            rows: Which environments these are, when one shield serves several.
            batched: Needed only where the shape cannot tell, as with a `Sequence` space.
            best: Keep only the actions that the soft constraints would not have replaced.
        """
        actions = self.actions
        if not isinstance(actions, DiscreteActions):
            raise InvalidInput(f"only discrete actions have a mask; the space is {actions.space}")
        actions.require_enumerable("a mask")
        size = None if batched is False else self.observations.batch_size(observation, batched)
        device = trees.device_of(observation)
        inputs: Case | Batch
        if size is not None:
            seen = self.observations.many_in_place(observation, size)
            inputs = Batch(self._spaces, seen, np.zeros(size, np.int8), checked_rows(rows, size))
        elif device is None:
            row = None if rows is None else checked_row(np.squeeze(rows))
            inputs = Case(self._spaces, self.observations.one(observation), 0, row)
        else:  # only a batch takes tensors to the constraints
            seen = trees.moved(self.observations.lift(self.observations.one(observation)), device)
            inputs = Batch(
                self._spaces,
                seen,
                np.zeros(1),
                checked_rows(rows if rows is None else np.ravel(rows), 1),
            )
        if mask is not None:
            own = actions.parse_mask(mask, size)
            inputs.mask = own if isinstance(inputs, Case) else np.atleast_2d(own)
        safe = safe_mask(self._gate, inputs, best)
        safe = safe[0] if size is None and device is not None else safe
        if len(actions.sizes) > 1:
            safe = safe.reshape(*safe.shape[:-1], *actions.sizes)
        return safe if device is None else cast(Array, tensors.moved(safe, device))

    def observe(
        self, next_observation: Any, reward: Any, done: Any, *, row: int | None = None
    ) -> None:
        """Deliver what followed the last committed call: single values or batches, as it was.

        Call it after every step, or no constraint can notice that its model is wrong. Wrappers and
        guards do so for you. After `filter(row=...)` for several environments, `row` says whose
        outcome this is.
        """
        self._gate.observe(
            None if row is None else checked_row(row), next_observation, reward, done
        )

    def reset(self, rows: ArrayLike | None = None, *, seed: int | None = None) -> None:
        """Begin new episodes: in all environments, or those given by index or by a bool mask.

        With a seed, their draws start over from it, as an environment's own do.
        """
        if rows is not None:
            given = numbers(rows, None, "rows").ravel()
            rows = given.nonzero()[0] if given.dtype == bool else checked_rows(given, len(given))
        self._gate.reset(rows, None if seed is None else checked_seed(seed, InvalidInput))

    def compilations(self) -> list[Compilation]:
        """Return which of the constraints' functions run as graphs, and what stopped the others."""
        with self._gate.lock:
            return [each for constraint in self.constraints for each in constraint.compilations()]

    def guard(self, controller: Callable[..., Any]) -> Guard:
        """Return `controller` with this shield behind it, for use with no environment."""
        return Guard(self, controller)

    def close(self) -> None:
        """Close the log. In shadow mode, raise if a write to it has failed."""
        self._gate.close()

    def _release(self, inputs: Case | Batch, commit: bool) -> Any:
        """As `Gate.release`, with the actions in the space's own form, those of a refusal too."""
        try:
            decided = self._gate.release(inputs, commit)
        except ShieldError as error:
            if error.decision is not None:
                unpack(error.decision, self.actions)
            raise
        unpack(decided, self.actions)
        return decided

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Shield({[c.name for c in self.constraints]}, projector={self.projector.name!r})"
