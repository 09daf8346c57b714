"""Logs that would give a one-step shield which misleads."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from shieldkit import InvalidInput, ShieldWarning, Transitions
from shieldkit.spaces import Actions
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.learned_linear.report import SignalQuality
from shieldkit_plugins.models.fitting.features import action_features, discrete_axes, standardised
from shieldkit_plugins.models.fitting.lags import Series, find_timing, late_effects

#: A signal is refused if the action's effect is no more than this share of its change.
MIN_EFFECT = 0.05
#: It is refused too if more than this share of an action's effect comes in later steps.
MAX_LATE = 0.3
#: Fitting warns if a signal cannot be kept from rising in this share of the steps near its limit.
MAX_UNSTOPPABLE = 0.2
LOOK_AHEAD = (
    "Use a constraint that looks ahead, such as Avoid(DVAE.fit(log), cost) or BackupRollout"
)


def require_prompt_effect(log: Transitions, changes: Array, drifts: Array) -> None:
    """Raise if actions move a signal late. A fit would credit that to the next action.

    `drifts` are the changes that the fit foretells from the observation alone. Without them, what
    is only nonlinear in the state would pass for a late effect of the actions that led there.
    """
    if (series := Series.of(log)) is None:
        return
    states = np.hstack([series.states, standardised(drifts)[0]])
    series = replace(series, states=states, changes=changes)
    figures = zip(find_timing(series).delays, *late_effects(series), strict=True)
    for index, (delay, late, until) in enumerate(figures):
        if delay > 0:
            found = f"the action first moves signal {index} after a delay of {delay} step(s)"
        elif late > MAX_LATE and not delay:
            found = (
                f"signal {index} lags: {late:.0%} of an action's effect comes up to {until} "
                "step(s) later, through something that is not observed"
            )
        else:
            continue
        raise InvalidInput(f"{found}, so a one-step shield would act too late. {LOOK_AHEAD}")


def require_control(qualities: tuple[SignalQuality, ...], warn: bool) -> None:
    for index, signal in enumerate(qualities):
        if not signal.change:
            raise InvalidInput(
                f"signal {index} never changes in the held-out steps, so the action has no "
                "measurable effect on it; make the cost a distance to the limit, and not a flag"
            )
        if not signal.effect > MIN_EFFECT * signal.change:
            raise InvalidInput(
                f"the action has no measurable effect on signal {index} within one step: it "
                f"accounts for {signal.effect / signal.change:.1%} of the change, so a one-step "
                f"shield would act too late. {LOOK_AHEAD}. If noise hides it, log more steps"
            )
    for index, signal in enumerate(qualities):
        if warn and signal.unstoppable > MAX_UNSTOPPABLE:
            warnings.warn(
                f"no action keeps signal {index} from rising in {signal.unstoppable:.0%} of the "
                f"logged steps nearest its limit, so the shield will meet dead ends. {LOOK_AHEAD}",
                ShieldWarning,
                stacklevel=4,
            )


def require_every_choice(space: Actions, actions: Any) -> None:
    taken = action_features(space, actions, skip=0).sum(axis=0)
    counts = np.split(taken, np.cumsum(space.sizes, dtype=int))[:-1]
    firsts = space.low.ravel()[discrete_axes(space)]
    for axis, (first, count) in enumerate(zip(firsts, counts, strict=True)):
        if not count.all():
            where = f" on axis {axis}" if len(counts) > 1 else ""
            raise InvalidInput(
                f"action {int(first) + count.argmin()}{where} is never taken in the steps that are "
                "trained on, so its effect is unknown; record with explore=0.3. If the actions are "
                "amounts, and not choices, give the log a Box as its action_space"
            )
