"""The shield: it lets safe actions through, replaces unsafe ones, and records why."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from shieldkit.constraint import Constraint, Context
from shieldkit.correction.projector import Projector, RiskScorer
from shieldkit.decision import Decision, Decisions
from shieldkit.errors import ConfigError, InvalidInput, ShieldError
from shieldkit.guard import Guard
from shieldkit.pickling import CloudPickled
from shieldkit.pipeline.inputs import Batch, Case, environment_numbers
from shieldkit.pipeline.masks import safe_mask, safe_masks
from shieldkit.pipeline.outcomes import deliver
from shieldkit.pipeline.parts import Parts
from shieldkit.pipeline.release import Gate
from shieldkit.spaces import DiscreteActions, action_set, observation_set, tensors, trees
from shieldkit.spaces.numbers import numbers, show
from shieldkit.spaces.trees import Array
from shieldkit.stats import Stats

if TYPE_CHECKING:
    from shieldkit.config.shield_config import ShieldConfig


class Shield(CloudPickled):
    """Stands between a policy and an environment.

    Args:
        observation_space: Any Gymnasium space; for a vector environment, the single space.
        action_space: `Discrete`, `MultiDiscrete`, `MultiBinary`, or a `Box` of floats.
        constraints: Every released action satisfies all of them, unless it is the fallback.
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
    ) -> None:
        if not isinstance(shadow, bool | np.bool_):
            raise ConfigError(f"shadow must be True or False; received {show(shadow)}")
        self.observation_space = observation_space
        self.action_space = action_space
        context = Context(
            observation_set(observation_space), action_set(action_space), _listed(constraints), env
        )
        self._parts = Parts(context, projector, _listed(scorers), _seed(seed, ConfigError))
        self._gate = Gate(self._parts, fallback, bool(shadow))
        self.observations, self.actions = context.observations, context.actions
        self._stateful = bool(self._gate.memory.stateful)
        if audit is not None:
            from shieldkit.audit.write.recorder import Recorder  # loads structlog

            self._gate.log_to(Recorder(audit, self._parts, self._gate, env, metadata))

    @classmethod
    def from_config(
        cls, config: str | os.PathLike[str] | ShieldConfig, env: Any, **options: Any
    ) -> Self:
        """Build the shield that a config file describes, for an environment. `options` win."""
        from shieldkit.config.shield_config import as_config
        from shieldkit.wrappers.recipe import single_spaces

        return cls(*single_spaces(env), env=env, **as_config(config).options(env, options))

    @property
    def stats(self) -> Stats:
        return self._gate.stats

    @property
    def shadow(self) -> bool:
        return self._gate.shadow

    @property
    def constraints(self) -> tuple[Constraint, ...]:
        """The constraints as bound to this shield."""
        return tuple(check.constraint for check in self._parts.checks)

    @property
    def projector(self) -> Projector:
        return self._parts.projector

    @property
    def observes(self) -> bool:
        """Whether any constraint learns from outcomes. If none does, `observe` can be skipped."""
        return bool(self._gate.memory.observers)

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
        if self._parts.device is not None:
            self._parts.work_on(None)
        observation = self.observations.one(observation)
        action = actions.parse_one(action, "the action")
        if (
            type(action) is type(observation) is int
            and (self._gate.plain and commit)
            and values is metric is mask is draw is row is None
        ):
            return self._gate.release_integers(observation, action)
        case = Case(observation, action, 0)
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
            case.row = self._rows([row], 1).item()
        elif self._stateful and self._gate.memory.size != 1:
            self._gate.memory.require_size(1)
            decision = self._gate.release(case, commit)
            self._gate.memory.size = 1 if commit else None
            return decision
        return self._gate.release(case, commit)

    def filter_batch(
        self,
        observations: Any,
        actions: ArrayLike,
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
        try:
            size = len(actions)  # type: ignore[arg-type]
        except TypeError:
            raise InvalidInput(f"the actions must be a batch; received {show(actions)}") from None
        space, device = self.actions, self._work_beside(observations)
        batch = Batch(
            self.observations.many_in_place(observations, size),
            space.parse_in_place(actions, size, "the actions"),
            self._rows(rows, size),
            None if values is None else space.parse_values(values, size),
            None if metric is None else space.parse_metric(metric, size),
            None if mask is None else space.parse_mask(mask, size),
        )
        home = device or trees.device_of(actions)
        if home is not None or batch.values is not None:
            # Proposals that are not plainly valid have come back in NumPy, and must stay there.
            stay = self.projector.on_device and tensors.kind(batch.proposals) != "f"
            batch.proposals, batch.values = trees.moved(
                (batch.proposals, batch.values), device if stay else None
            )
        where = slice(size) if rows is None else batch.rows
        decisions = self._gate.release_batch(batch, where, commit)
        if commit and rows is None and self._stateful:
            self._gate.memory.size = size
        if home is not None:
            decisions.move(home)
        return decisions

    def mask(
        self,
        observation: Any,
        *,
        mask: Any = None,
        rows: ArrayLike | None = None,
        batched: bool | None = None,
    ) -> Array:
        """Return which discrete actions are safe, for one observation or for a batch.

        Index i on an axis is that axis's action `start + i`. `MultiDiscrete` gives a joint mask of
        shape `nvec`, and `MultiBinary(n)` one of n axes of 2. `mask` is the environment's own.
        `batched` is needed only where the shape cannot tell, as with a `Sequence` space.
        """
        actions = self.actions
        if not isinstance(actions, DiscreteActions):
            raise InvalidInput(f"only discrete actions have a mask; the space is {actions.space}")
        actions.require_enumerable("a mask")
        size = None if batched is False else self.observations.batch_size(observation, batched)
        own = None if mask is None else actions.parse_mask(mask, size)
        device = self._work_beside(observation)
        safe: Array
        if size is None:
            if rows is None:
                self._gate.memory.require_size(1)
            row = 0 if rows is None else self._rows(np.ravel(rows), 1).item()
            safe = safe_mask(self._gate, self.observations.one(observation), own, row)
        else:
            observations = self.observations.many_in_place(observation, size)
            safe = safe_masks(self._gate, observations, own, self._rows(rows, size))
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
        if self._gate.awaited:
            deliver(self._gate, row, next_observation, reward, done)

    def reset(self, rows: ArrayLike | None = None, *, seed: int | None = None) -> None:
        """Begin new episodes: in all environments, or those given by index or by a bool mask.

        With a seed, their draws start over from it, as an environment's own do.
        """
        gate, clock = self._gate, self._parts.clock
        seed = None if seed is None else _seed(seed, InvalidInput)
        if rows is None:
            index = np.arange(len(clock.ticks))
            gate.memory.size, gate.awaited = None, {}
            clock.latest_seed = clock.latest_seed if seed is None else seed
        else:
            given = np.atleast_1d(numbers(rows, None, "rows"))
            given = np.flatnonzero(given) if given.dtype == bool else given
            index = self._rows(given, len(given))
            for row in gate.awaited.keys() & index.tolist() if gate.awaited else ():
                del gate.awaited[row]
        if gate.recorder is not None:
            gate.recorder.reset(index, seed is not None)
        clock.reset(index, seed)
        gate.memory.reset(index)

    def guard(self, controller: Callable[..., Any]) -> Guard:
        """Return `controller` with this shield behind it, for use with no environment."""
        return Guard(self, controller)

    def report_violation(
        self, fields: Mapping[str, Any], row: int = 0, error: ShieldError | None = None
    ) -> None:
        """Count and log that the environment's last step really was unsafe.

        With an `error`, nobody could tell, which never counts as no harm. The error is logged too,
        and is then raised unless there is a fallback or the shield is in shadow mode.
        """
        fields = fields if error is None else {**fields, "error": str(error)}
        gate = self._gate
        gate.stats.violations += 1
        if gate.recorder is not None:
            gate.write(None, gate.recorder.event, "violation", row, fields)
        if error is not None:
            gate.tolerate(error)

    def close(self) -> None:
        """Close the log. In shadow mode, raise if a write to it has failed."""
        gate = self._gate
        if gate.recorder is not None:
            gate.write(None, gate.recorder.close)
        failure, gate.audit_failure = gate.audit_failure, None
        if failure is not None:
            raise failure

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Shield({list(self._parts.names[1:])}, projector={self.projector.name!r})"

    def _work_beside(self, observations: Any) -> Any:
        """Return the observations' device, if they are tensors, and have constraints work there."""
        device = None if type(observations) is int else trees.device_of(observations)
        if device != self._parts.device:
            self._parts.work_on(device)
        return device

    def _rows(self, rows: ArrayLike | None, size: int) -> Array:
        """Return the environment of each row, having made room for it."""
        if rows is None:
            self._gate.memory.require_size(size)
            index, needed = np.arange(size), size
        else:
            index = environment_numbers(rows, size)
            needed = int(index.max(initial=0)) + 1
        self._parts.clock.grow(needed)
        self._gate.memory.grow(needed)
        return index


def _seed(seed: Any, error: type[ShieldError]) -> int:
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise error(f"seed must be a whole number, 0 or more; received {show(seed)}")
    return int(seed) % 2**63


def _listed(components: Any) -> tuple[Any, ...]:
    if isinstance(components, Iterable) and not isinstance(components, str):
        return tuple(components)
    return (components,)
