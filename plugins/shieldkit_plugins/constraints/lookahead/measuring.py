"""Estimating a model's delay, disturbance and noise from observations and actions alone.

The plant is taken to be `x' = step(x, the action of delay steps ago) + w`, and is seen as `x + v`.
With A the slopes of `step`, what a prediction leaves unexplained is the residual

    r = w + v' - A v.

The delay is the one with the least residuals. Noise enters two residuals in a row with opposite
signs, so it cancels in a sum of k of them, where a disturbance adds up. How the mean square of such
sums grows with k tells the two apart. The largest sums then say how large the bounds must be.

What cannot be told apart is put down to the disturbance. That is the safe side: a bound on the
whole residual also covers how far the true state is from its prediction.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shieldkit.spaces import trees
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.model import Model

#: The longest delay that is looked for, unless a longer one is declared.
MAX_DELAY = 32
#: With fewer usable steps than this, nothing is estimated.
MIN_STEPS = 30
#: In a longer observation no slopes are taken, so all error counts as disturbance.
MAX_SLOPES = 128

# Sums of an odd and an even length are pooled, as noise that alternates cancels in the even ones.
_LENGTHS = (1, 2, 3, 4, 7, 8, 15, 16, 31, 32)
# How much of a disturbance may carry over to the next step, from white to constant.
_CARRIED = np.array([0.0, 0.7, 0.9, 1.0])[:, None]
_EVEN = math.sqrt(3)  # the bound of an evenly spread error, in standard deviations
# Standard errors by which a finding must stand out. Noise found by chance is small, and harmless.
_SURE, _LIKELY = 5.0, 2.5


class _Record(NamedTuple):
    """Steps of episodes, one episode after another. States and actions are flat rows.

    Attributes:
        age: How many steps of its episode came before each.
        usable: Which steps are to be judged.
    """

    before: Array
    actions: Array
    after: Array
    age: Array
    usable: Array

    def acting(self, delay: int, first: Array) -> Array:
        """Return the action that takes effect in each step. Those before any are `first`."""
        actions = np.roll(self.actions, delay, axis=0)
        actions[self.age < delay] = first
        return actions


def _recorded(model: Model, episodes: Sequence[tuple[Any, Any]]) -> _Record:
    parts = []
    for observations, actions in episodes:
        states = model.layout.flatten(observations)
        parts.append(
            (states[:-1], trees.flat_rows(actions), states[1:], np.arange(len(states) - 1))
        )
    before, actions, after, age = map(np.concatenate, zip(*parts, strict=True))
    # A model need be right only where the shield keeps the plant, if it was seen there at all.
    inside = np.asarray((model.costs(before) <= 0).all(axis=1))
    usable = inside if inside.sum() >= MIN_STEPS else np.ones_like(inside)
    return _Record(before, model.executable(actions), after, age, usable)


def measure(
    model: Model, episodes: Sequence[tuple[Any, Any]], first: Array, declared: int, ignored: Array
) -> dict[str, Any]:
    """Return `delay`, `disturbance` and `noise`, with room; or nothing, from too few steps.

    Args:
        episodes: As `Constraint.measure` takes them.
        first: The flat action that is pending as an episode starts.
        declared: The delay to keep, unless another is clearly better.
        ignored: Which elements the model does not claim to predict, [n].
    """
    if not episodes:
        return {}
    record, real = _recorded(model, episodes), model.layout.real

    def residuals(delay: int) -> Array:
        predicted = model.advance(record.before, record.acting(delay, first))
        return np.where(ignored, 0.0, record.after - predicted)

    usable = record.usable & np.isfinite(residuals(declared)).all(axis=1)
    if usable.sum() < MIN_STEPS:
        return {}
    sizes = np.where(real & ~ignored, np.maximum(abs(record.before), abs(record.after)), 0.0)
    rounding = model.rounding * np.maximum(sizes.max(axis=1, keepdims=True), model.unit) * real
    floor = np.maximum(rounding[usable].mean(axis=0), 1e-30)
    delay = _best_delay(lambda delay: residuals(delay)[usable] / floor, declared)
    errors = residuals(delay)
    usable &= np.isfinite(errors).all(axis=1)
    errors[~usable] = 0.0
    errors[:, (abs(errors) <= rounding)[usable].all(axis=0)] = 0.0
    record = record._replace(actions=record.acting(delay, first), usable=usable)
    disturbance, noise = _bounds(model, record, errors)
    # A short record has probably not seen the worst.
    room = np.where(real, 1.25 + 5 / math.sqrt(usable.sum()), 1.0)
    return {
        "delay": delay,
        "disturbance": [_rounded_up(bound) for bound in room * disturbance],
        "noise": [_rounded_up(bound) for bound in room * noise],
    }


def _best_delay(residuals: Callable[[int], Array], declared: int) -> int:
    """Return the delay of least residuals, given in units of rounding. No element outweighs."""

    def squares(delay: int) -> Array:
        found: Array = np.minimum(np.nan_to_num(residuals(delay) ** 2, nan=1e150), 1e150)
        return 1.0 + found

    delays = sorted({*range(MAX_DELAY + 1), declared})
    best = min(delays, key=lambda delay: np.log(squares(delay).mean(axis=0)).sum())
    theirs, ours = squares(declared), squares(best)
    gains = ((theirs - ours) / (theirs + ours).mean(axis=0)).sum(axis=1)
    return best if gains.mean() > _SURE * gains.std() / math.sqrt(len(gains)) else declared


def _bounds(model: Model, record: _Record, errors: Array) -> tuple[Array, Array]:
    """Return each element's disturbance and noise, which between them cover all that was seen."""
    real = model.layout.real
    disturbance, noise = np.abs(errors).max(axis=0), np.zeros(len(real))
    erring = np.flatnonzero(real & (disturbance > 0)).tolist()
    if len(real) > MAX_SLOPES or not erring:
        return disturbance, noise
    ahead = _usable_ahead(record)
    passed_on, splits = np.zeros((len(real), len(real))), {}
    for at in erring:
        slopes = _slopes(model, record, at, disturbance[at])
        passed_on[:, at] = np.abs(slopes[record.usable]).mean(axis=0)
        splits[at] = _split(errors[:, at], slopes[:, at], ahead)
    np.fill_diagonal(passed_on, 0.0)
    spread = np.zeros(len(real))
    spread[erring], noise[erring] = np.transpose([(s.spread, s.noise) for s in splits.values()])
    for at, split in splits.items():
        # The noise of other elements, which `step` passes on, has been taken for a disturbance.
        # It is a difference of two estimates, so no more than half is given back.
        whole = max(split.drift, split.even)
        own = whole**2 - np.sum((_EVEN * passed_on[at] * spread) ** 2)
        disturbance[at] = math.sqrt(max(own, whole**2 / 4))
    return disturbance, noise


def _usable_ahead(record: _Record) -> Array:
    """Return for each step how many usable ones of its episode follow in a row, with itself."""
    index = np.arange(len(record.age))
    last = ~np.append(record.usable[1:] & (record.age[1:] > 0), False)
    ends = np.minimum.accumulate(np.where(last, index, len(index))[::-1])[::-1]
    return np.where(record.usable, ends - index + 1, 0)


def _slopes(model: Model, record: _Record, at: int, size: float) -> Array:
    """Return how the next state follows one element, [N, n], over the size of its errors."""
    nudge = np.where(np.arange(record.before.shape[1]) == at, size / 2, 0.0)
    high, low = (model.advance(record.before + s * nudge, record.actions) for s in (1, -1))
    slopes: Array = np.nan_to_num((high - low) / size, nan=0.0, posinf=0.0, neginf=0.0)
    return slopes


class _Sums(NamedTuple):
    """One element's residuals, carried forward and added up over each window of one length.

    Attributes:
        sizes: Each sum's magnitude.
        of_noise, of_drift: The most that a noise of 1, and a disturbance of 1, can make of each.
        mean_squares: What a variance of 1 gives on average: in noise, then as each of `_CARRIED`.
    """

    length: int
    sizes: Array
    of_noise: Array
    of_drift: Array
    mean_squares: Array


def _sums(errors: Array, slopes: Array, ahead: Array) -> Iterator[_Sums]:
    """Yield the sums of each length that the episodes are long enough for."""
    starts = np.argsort(-ahead, kind="stable")  # so that those still open are always the first
    total, product, drift = np.zeros(len(starts)), np.ones(len(starts)), np.zeros(len(starts))
    variance = shared = np.zeros((len(_CARRIED), len(starts)))
    for length in range(1, _LENGTHS[-1] + 1):
        if (count := np.count_nonzero(ahead >= length)) < MIN_STEPS:
            return
        steps = starts[:count] + length - 1
        slope = slopes[steps]
        total, product = slope * total[:count] + errors[steps], slope * product[:count]
        drift = np.abs(slope) * drift[:count] + 1
        variance = slope**2 * variance[:, :count] + 2 * slope * shared[:, :count] + 1
        shared = _CARRIED * (slope * shared[:, :count] + 1)
        if not drift.max() < 1e50:  # so unstable that longer sums would overflow
            return
        if length in _LENGTHS:
            means = np.append(np.mean(1 + product**2), variance.mean(axis=1))
            yield _Sums(length, np.abs(total), 1 + np.abs(product), drift, means)


class _Split(NamedTuple):
    """One element's errors.

    Attributes:
        drift, noise: Bounds that cover every sum.
        spread: The standard deviation of the noise.
        even: The disturbance's bound if its white part is evenly spread. Under much noise that
            says more than the largest sums do.
    """

    drift: float
    noise: float = 0.0
    spread: float = 0.0
    even: float = 0.0


def _split(errors: Array, slopes: Array, ahead: Array) -> _Split:
    """Return the account with the least disturbance, of those that the residuals bear out."""
    sums, largest = list(_sums(errors, slopes, ahead)), np.abs(errors).max()
    accounts = [_Split(largest), _quick_noise(sums, largest), _slow_noise(sums, errors, ahead)]
    return min(filter(None, accounts), key=lambda split: max(split.drift, split.even))


def _quick_noise(sums: list[_Sums], largest: float) -> _Split | None:
    """Fit the mean squares of the sums, and scale the fit until it covers the largest."""
    from scipy.optimize import nnls  # slow to import

    if len(sums) < 4:
        return None
    rows = np.array([[np.mean((s.sizes / largest) ** 2), *s.mean_squares] for s in sums])
    rows = rows[: len(rows) // 2 * 2].reshape(-1, 2, rows.shape[1]).sum(axis=1)
    # Long sums overlap, so they are fewer than they seem, and count for less.
    weights = np.array([math.sqrt(len(s.sizes) / s.length) for s in sums[1::2]])
    rows *= (weights / np.maximum(rows[:, 0], 1e-30))[:, None]
    variances, misfit = nnls(rows[:, 1:], rows[:, 0])
    if nnls(rows[:, 2:], rows[:, 0])[1] ** 2 - misfit**2 < _LIKELY**2:
        return None
    spread, white, lasting = largest * np.sqrt([*variances[:2], variances[2:].sum()])
    moved = math.hypot(white, lasting)
    scale = max((s.sizes / (s.of_noise * spread + s.of_drift * moved)).max() for s in sums)
    noise = min(max(scale, _EVEN) * spread, (sums[0].sizes / sums[0].of_noise).max())
    return _Split(scale * moved, noise, spread, math.hypot(_EVEN * white, lasting))


def _slow_noise(sums: list[_Sums], errors: Array, ahead: Array) -> _Split | None:
    """Find noise that keeps its sign for long. It shows as jumps, each of which undoes the last."""
    large = np.abs(errors) > np.abs(errors).max() / 2
    jumps = np.flatnonzero(large)
    undone = (np.diff(np.sign(errors[jumps])) != 0)[np.diff(jumps) < ahead[jumps[:-1]]]
    # Gusts would undo one another by chance, half the time.
    if (
        not sums
        or not _SURE**2 <= len(undone) <= np.count_nonzero(ahead) / 3
        or undone.mean() < 0.95
    ):
        return None
    drift = np.abs(errors[~large]).max(initial=0.0)
    noise = max(((s.sizes - s.of_drift * drift) / s.of_noise).max() for s in sums)
    return _Split(drift, noise, noise / _EVEN)


def _rounded_up(bound: float) -> float:
    """Return the next number of two significant digits."""
    if bound <= 0:
        return 0.0
    place = math.floor(math.log10(bound)) - 1
    return float(f"{math.ceil(bound / 10.0**place - 1e-9)}e{place}")
