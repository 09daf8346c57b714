"""The shield: it lets safe actions through, replaces unsafe ones, and records why."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Set
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from shieldkit.allocator import LARGE_BATCH, keep_freed_memory
from shieldkit.binding import bind_components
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
from shieldkit.pickling import CloudPickled
from shieldkit.spaces import DiscreteActions, action_set, observation_set, tensors, trees
from shieldkit.spaces.names import Names
from shieldkit.spaces.numbers import numbers, outside, show
from shieldkit.spaces.trees import Array
from shieldkit.stats import Stats
from shieldkit.tracing.reports import Compilation

if TYPE_CHECKING:
    from shieldkit.config.shield_config import ShieldConfig

#: Environments are numbered below this.
MAX_ENVIRONMENTS = 2**24


class Shield(CloudPickled):
    """Stands between a policy and an environment. Several threads may share it.

    Args:
        observation_space: Any Gymnasium space; for a vector environment, the single space.
        action_space: `Discrete`, `MultiDiscrete`, `MultiBinary`, `Box`, or a `Dict` or `Tuple` of
            these.
        constraints: Every released action satisfies all of them, unless it is the fallback. Those
            in `sk.soft` give way where they must.
        projector: Picks the replacement. The default follows the action space, unless a
            constraint brings its own.
        scorers: Rank the safe replacements.
        fallback: What to release when nothing can be verified: an action, a function of the
            observation, or `"least_unsafe"`. With None, the shield raises instead.
        audit: Where to log: a path, a logger, or an `Audit` with options.
        shadow: Always release the proposal, and only report what would have happened.
        seed: Seeds the draw among equally good replacements.
        env: The environment, for components that read from it. The shield does not keep it.
        metadata: Anything to note in the log's start record.
        observation_names, action_names: A name for each element, with any unit: `"power [kW]"`.
            `Dict` keys are names already. Rules, errors and the audit tools use them.
        parameters: Numbers that rules refer to by name, as in `{"cap": 80}`.
        step_seconds: How long a step lasts, so that a rule's window may be a duration.
        initial: The action before an episode's first: by name, as in `{"power": 30}`, or whole.
    """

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
    ) -> None:
        if not isinstance(shadow, bool | np.bool_):
            raise ConfigError(f"shadow must be True or False; received {show(shadow)}")
        self.observation_space = observation_space
        self.action_space = action_space
        sides = observation_set(observation_space), action_set(action_space)
        said = observation_names, action_names, parameters, step_seconds, initial
        self.names = Names(observation_space, action_space, *said)
        context = Context(*sides, _listed(constraints), env, names=self.names)
        self.observations, self.actions = context.observations, context.actions
        seed = _seed(seed, ConfigError)
        blueprint = bind_components(context, projector, _listed(scorers), fallback, bool(shadow))
        self._spaces = blueprint.spaces
        self._gate = Gate(blueprint, seed)
        if audit is not None:
            from shieldkit.audit.write.recorder import Recorder  # loads structlog

            self._gate.log = log = Recorder(
                audit, blueprint, self._gate.standing.clock, env, metadata
            )
            self._gate.write(log.start)

    @classmethod
    def from_config(
        cls, config: str | os.PathLike[str] | ShieldConfig, env: Any, **options: Any
    ) -> Self:
        """Build the shield that a config file describes, for an environment. `options` win."""
        from shieldkit.config.shield_config import as_config

        return cls(*single_spaces(env), env=env, **as_config(config).options(env, options))

    @property
    def stats(self) -> Stats:
        return self._gate.stats

    @property
    def audit_head(self) -> str | None:
        """The last logged record's run, number and hash, to keep elsewhere for `audit.verify`."""
        return None if self._gate.log is None else self._gate.log.head

    @property
    def shadow(self) -> bool:
        return self._gate.blueprint.shadow

    @property
    def constraints(self) -> tuple[Constraint, ...]:
        """The constraints as bound to this shield."""
        return tuple(constraint.source for constraint in self._gate.blueprint.constraints)

    @property
    def soft(self) -> frozenset[str]:
        """The names of the constraints that may give way."""
        return self._gate.blueprint.soft

    @property
    def projector(self) -> Projector:
        return cast(Corrector, self._gate.blueprint.corrector).projector

    @property
    def observes(self) -> bool:
        """Whether any constraint learns from outcomes. If none does, `observe` can be skipped."""
        return bool(self._gate.monitors.observers)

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
            case.row = _row(row)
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

        Row i is environment i, unless `rows` numbers them otherwise. Given torch tensors, it
        returns tensors on their device.
        """
        space = self.actions
        size = space.batch_size(actions)
        if size >= LARGE_BATCH:
            keep_freed_memory()
        seen = self.observations.many_in_place(observations, size)
        batch = Batch(
            self._spaces, seen, space.flatten(actions, size, "the actions"), _rows(rows, size)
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
        shape `nvec`, and `MultiBinary(n)` one of n axes of 2. `mask` is the environment's own.
        `batched` is needed only where the shape cannot tell, as with a `Sequence` space.
        `best` keeps only the actions that the soft constraints would not have replaced.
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
            inputs = Batch(self._spaces, seen, np.zeros(size, np.int8), _rows(rows, size))
        elif device is None:
            row = None if rows is None else _row(np.squeeze(rows))
            inputs = Case(self._spaces, self.observations.one(observation), 0, row)
        else:  # only a batch takes tensors to the constraints
            seen = trees.moved(self.observations.lift(self.observations.one(observation)), device)
            inputs = Batch(
                self._spaces, seen, np.zeros(1), _rows(rows if rows is None else np.ravel(rows), 1)
            )
        if mask is not None:
            own = actions.parse_mask(mask, size)
            inputs.mask = own if isinstance(inputs, Case) else np.atleast_2d(own)
        safe = safe_mask(self._gate, inputs, best)
        safe = safe.reshape(-1) if size is None else safe
        if len(actions.sizes) > 1:
            safe = safe.reshape(*safe.shape[:-1], *actions.sizes)
        moved: Array = tensors.moved(safe, device)
        return moved

    def observe(
        self, next_observation: Any, reward: Any, done: Any, *, row: int | None = None
    ) -> None:
        """Deliver what followed the last committed call: single values or batches, as it was.

        After `filter(row=...)` for several environments, `row` says whose outcome this is.
        """
        self._gate.observe(None if row is None else _row(row), next_observation, reward, done)

    def reset(self, rows: ArrayLike | None = None, *, seed: int | None = None) -> None:
        """Begin new episodes: in all environments, or those given by index or by a bool mask.

        With a seed, their draws start over from it, as an environment's own do.
        """
        if rows is not None:
            given = np.atleast_1d(numbers(rows, None, "rows"))
            rows = np.flatnonzero(given) if given.dtype == bool else _rows(given, len(given))
        self._gate.reset(rows, None if seed is None else _seed(seed, InvalidInput))

    def compilations(self) -> list[Compilation]:
        """Return which of the constraints' functions run as graphs, and what stopped the others."""
        with self._gate.lock:
            return [each for constraint in self.constraints for each in constraint.compilations()]

    def guard(self, controller: Callable[..., Any]) -> Guard:
        """Return `controller` with this shield behind it, for use with no environment."""
        return Guard(self, controller)

    def report_violation(
        self, fields: Mapping[str, Any], row: int = 0, error: ShieldError | None = None
    ) -> None:
        """Count and log that the environment's last step really was unsafe.

        `fields` go into the record. A list of names under `"harms"` is counted by name too.
        With an `error`, nobody could tell, which never counts as no harm. The error is logged too,
        and is then raised unless there is a fallback or the shield is in shadow mode.
        """
        fields = fields if error is None else {**fields, "error": str(error)}
        gate = self._gate
        with gate.lock:
            gate.standing.grow(_row(row) + 1)
            gate.stats.add_violation(fields.get("harms", ()))
            if gate.log is not None:
                gate.write(gate.log.event, "violation", row, fields)
        if error is not None:
            gate.tolerate(error)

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


def _rows(rows: Any, size: int) -> Array | None:
    """Validate the `rows` argument: the environment of each of `size` rows."""
    if rows is None:
        return None
    index = numbers(rows, (size,), "rows")
    if size and (
        index.dtype.kind not in "iu"
        or outside(index, 0, MAX_ENVIRONMENTS - 1) is not None
        or len(set(index.tolist())) < size
    ):
        raise InvalidInput(
            f"rows must be distinct integers from 0 to {MAX_ENVIRONMENTS - 1:,}; received "
            f"{show(index)}"
        )
    return index.astype(np.int64)


def _row(row: Any) -> int:
    if type(row) is int and 0 <= row < MAX_ENVIRONMENTS:
        return row
    return int(cast(Array, _rows([row], 1))[0])


def _seed(seed: Any, error: type[ShieldError]) -> int:
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise error(f"seed must be a whole number, 0 or more; received {show(seed)}")
    return int(seed) % 2**63


def _listed(components: Any) -> tuple[Any, ...]:
    if isinstance(components, Iterable) and not isinstance(components, str):
        return tuple(components)
    return (components,)
