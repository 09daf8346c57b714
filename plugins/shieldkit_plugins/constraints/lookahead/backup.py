"""Allow an action if a backup controller could keep things safe after it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from shieldkit import Context, Linearization
from shieldkit.option_checks import OptionChecks
from shieldkit.spaces import BoxActions, trees
from shieldkit.spaces.differences import differentiate
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.predictive import BATCH, Predictive
from shieldkit_plugins.constraints.lookahead.rollouts import RESIDUAL_SHARE, Rollouts
from shieldkit_plugins.models.dynamics import UNTRIED

if TYPE_CHECKING:
    from shieldkit.graphs import Graph, Tape
    from shieldkit_plugins.constraints.lookahead.certificates import Certificates
    from shieldkit_plugins.constraints.lookahead.symbolic import SymbolicModel

MAX_HORIZON = 100_000
# Unstable dynamics amplify rounding along a rollout, so it gets this many more allowances.
_AMPLIFIED = 4


class _Compiled(NamedTuple):
    graph: Graph
    backup: Tape
    certificates: Certificates | None  # None where the graph is the definition


class BackupRollout(Predictive):
    """Allows an action if `backup`, taking over one step later, stays safe for the horizon.

    Every function takes a batch of observations, in float64 and int64.

    Args:
        step: `step(observations, actions)` predicts the next observations. It may also have the
            members of a `Dynamics`, which give the defaults of `margin` and `tolerance`.
        cost: `cost(observations)` gives [B] or [B, k]; `<= 0` is safe.
        backup: `backup(observations)` gives actions. `Box` actions are clipped to the bounds.
        horizon: How many observations ahead are judged; 1 is the next one alone.
        terminal: A set from which the backup stays safe for ever, as costs (`<= 0` is inside) or as
            bools (True is inside). A rollout must reach it within the horizon, and ends there.
        margin: How far disturbances and model error may raise the costs along a rollout: a number,
            or one for each cost. Only the backup's own action may use this reserve.
        tolerance: How far an observation may be from its prediction before the model is reported
            as wrong: a number, or one for each element.
        rounding: The relative error of observations to allow for. The default suits their dtype.
        labels: A name for each cost, for explanations.
        static: Promises that the functions depend on their arguments alone. Their graph is then
            the definition, if they can be traced. Otherwise they confirm every rollout.
        trace: False never traces them.
    """

    def __init__(
        self,
        step: Callable[[Any, Array], Any],
        cost: Callable[[Any], Any],
        backup: Callable[[Any], Any],
        horizon: int,
        *,
        terminal: Callable[[Any], Any] | None = None,
        margin: ArrayLike | None = None,
        tolerance: ArrayLike | None = None,
        rounding: float | None = None,
        labels: Sequence[str] | None = None,
        name: str = "backup_rollout",
        static: bool = False,
        trace: bool = True,
    ) -> None:
        check = OptionChecks("constraint", name)
        wanted = f"a whole number from 1 to {MAX_HORIZON:,}"
        self.horizon = int(
            check.number(
                "horizon", horizon, wanted, lambda x: 1 <= x <= MAX_HORIZON and x == int(x)
            )
        )
        self._backup = check.function("backup", backup, BATCH)
        self._terminal = None if terminal is None else check.function("terminal", terminal, BATCH)
        super().__init__(step, cost, margin, tolerance, rounding, labels, name, static, trace)

    def cost(self, observations: Any, actions: Array) -> Array:
        """Return the highest of each cost along the rollout, and then the terminal set's."""
        states = self._model.layout.flatten(observations, len(actions))
        if (compiled := self._compiled.current()) is not None and self.static:
            return self._defined(compiled.graph, states, actions)
        with np.errstate(all="ignore"):
            if compiled is not None:
                confirmed, stale = compiled.certificates.costs(states, actions)
                if confirmed is not None:
                    return self._vouched(confirmed, actions)
                if stale:
                    self.retrace()
            bare, reserve = self._judged(states, actions)
            costs = bare + reserve
            if (tight := (costs > 0) & (bare <= 0)).any():
                # An earlier step kept the reserve for the backup, so the backup may spend it.
                rows = np.flatnonzero(tight.any(axis=1))
                same = self._rollouts.actions(states[rows]) == actions[rows]
                rows = rows[same.reshape(len(rows), -1).all(axis=1)]
                costs[rows] = bare[rows]
        return self._vouched(costs, actions)

    def graph(self) -> Graph | None:
        return self._graph()

    def linearize(self, observations: Any, actions: Array) -> Linearization:
        # The reserve moves in small jumps, which would spoil the default's differences.
        box, states = self._model.actions, self._model.layout.flatten(observations, len(actions))
        assert isinstance(box, BoxActions)
        with np.errstate(all="ignore"):
            values, slopes = differentiate(
                lambda rows, points: np.hstack(self._judged(states[rows], points)), actions, box
            )
        bare, reserve = np.hsplit(values, 2)
        slopes = slopes[:, : bare.shape[1]]
        return Linearization(bare + reserve, np.where(np.isfinite(slopes), slopes, 0.0))

    def safe_action(self, observations: Any) -> Array:
        states = self._model.layout.flatten(observations, trees.size(observations))
        if self.static and (compiled := self._compiled.built) is not None:
            # Only the graph's backup may spend the reserve, and it may differ in the last place.
            space, nothing = self._model.actions, np.zeros((1, 0))
            actions: Array = compiled.backup(states, nothing, nothing).reshape(-1, *space.shape)
            if np.isfinite(actions).all():
                return actions.astype(space.argument_dtype)
        return self._rollouts.actions(states)

    def lasting_cost(self, observations: Any, actions: Array) -> Array:
        """Return the harm along the whole rollout, which is less the sooner the backup ends it.

        The worst moment alone cannot say that, since an action may come too late to change it.
        """
        model = self._model
        with np.errstate(all="ignore"):
            states = model.advance(model.layout.flatten(observations, len(actions)), actions.copy())
            harm: Array = np.fmax(model.costs(states), 0.0).sum(axis=1)
            for _ in range(self.horizon - 1):
                states = self._rollouts.follow(states, 1)[0]
                harm += np.fmax(model.costs(states), 0.0).sum(axis=1)
        return harm

    def explain(self, observation: Any, action: Any) -> str | None:
        start, actions = self._lifted(observation), np.array([action])
        if self._dynamics.untried(actions)[0]:
            return UNTRIED
        with np.errstate(all="ignore"):
            costs, arrived = self._rollouts.trace(self._model.advance(start, actions.copy()))
            verb, excess = "is violated", costs
            if not (costs > 0).any():
                if self._terminal is not None and not arrived:
                    return f"the backup does not reach the terminal set within {self.horizon} steps"
                reserve = self._judged(start, actions)[1][:, : costs.shape[1]]
                verb, excess = "is nearer than its margin", costs + reserve
        if not len(steps := np.flatnonzero((excess > 0).any(axis=1))):
            return None
        step = int(steps[0])
        column = int(np.nanargmax(excess[step]))
        when = f"in {step + 1} steps, even if the backup takes over after this one"
        return (
            f"{self._label(column, costs.shape[1])} {verb} {when if step else 'at the next step'} "
            f"(cost {costs[step, column]:.3g})"
        )

    def findings(self) -> list[str]:
        """Test the promise of the terminal set, where rollouts from sampled states reach it."""
        if self._terminal is None:
            return []
        model, rollouts = self._model, self._rollouts
        count = max(4, min(256, 2**20 // (self.horizon * model.layout.size)))
        with np.errstate(all="ignore"):
            starts = model.layout.flatten(self._samples(count), count)
            path = np.concatenate([starts[None], rollouts.follow(starts, 2 * self.horizon)])
            flat = path.reshape(-1, model.layout.size)
            costs = model.costs(flat).max(axis=1).reshape(-1, count)
            inside = (rollouts.away(flat).reshape(-1, count) <= 0) & (costs <= 0)
        broken = np.logical_or.accumulate(inside) & (costs > 0)
        for step, row in np.argwhere(broken)[:1].tolist():
            entry = int(np.flatnonzero(inside[:step, row])[-1])
            return [
                f"the backup does not keep the terminal set safe: from {show(path[entry, row])}, "
                f"inside it, the model is unsafe {step - entry} step(s) later; make the set smaller"
            ]
        return []

    def _fit(self, context: Context) -> None:
        super()._fit(context)
        self._rollouts = Rollouts(self._model, self._backup, self._terminal, self.horizon)

    def _warm(self) -> None:
        with np.errstate(all="ignore"):
            self._rollouts.follow(self._model.layout.flatten(self._samples(3), 3), 1)
        super()._warm()

    def _judged(self, states: Array, actions: Array) -> tuple[Array, Array]:
        """Return the costs of the rollouts, and how far below zero they are to stay."""
        peaks = self._rollouts.peaks(self._model.advance(states, actions.copy()))
        reserve = self._reserve(peaks.steps, self._model.costs_and_rounding(peaks.states)[1])
        if self._terminal is None:
            return peaks.costs, reserve
        return np.concatenate([peaks.costs, peaks.away[:, None]], axis=1), reserve

    def _reserve(self, steps: Array, rounding: Array) -> Array:
        """Return how far below zero each cost is to stay, and 0 for the terminal set's."""
        # The allowance for rounding grows with each step ahead, so a continuous action that was
        # verified at the very edge leaves some room to the next one.
        allowances = (steps + _AMPLIFIED) * (1 + RESIDUAL_SHARE)
        reserve: Array = allowances * rounding + self._margins(rounding.shape[-1])
        if self._terminal is None:
            return reserve
        return np.concatenate([reserve, np.zeros((*reserve.shape[:-1], 1))], axis=-1)

    def _compile(self, model: SymbolicModel) -> _Compiled:
        from shieldkit.tracing.traces import Program, tape_of
        from shieldkit_plugins.constraints.lookahead.certificates import Certificates

        certificates, write = None, partial(self._written, model)
        if not self.static:
            noting = tape_of(partial(write, slopes=False, noting=True), *model.sizes)
            certificates = Certificates(self._rollouts, noting, model.width, model.weight)
        graph = Program(write, model.sizes, model.width + (self._terminal is not None))
        return _Compiled(graph, tape_of(lambda s, _: model.action(s), model.sizes[0]), certificates)

    def _written(
        self, model: SymbolicModel, state: Any, action: Any, slopes: bool, noting: bool = False
    ) -> Any:
        """Return `cost` on symbols, and its gradients; or with `noting`, a certificate's end."""
        from shieldkit_plugins.constraints.lookahead.symbolic import roll

        bare, steps, top, own, gradients = roll(model, self.horizon, state, action, slopes, noting)
        probes, probed, rounding = model.probed(top)
        costs = bare + self._reserve(steps, rounding)
        if not slopes:  # as in `linearize`, a search is not told of the backup's privilege
            costs = np.where(own & ((costs > 0) & (bare <= 0)).any(), bare, costs)
        if noting:
            return np.concatenate([costs, rounding, probes.ravel(), probed.ravel()])
        return costs, gradients
