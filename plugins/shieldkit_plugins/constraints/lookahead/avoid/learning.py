"""Fitting the linear policy that saves the most states: regulators, then cross-entropy search."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.avoid.practice import Practice
from shieldkit_plugins.constraints.lookahead.avoid.regulators import linear_fits

_GENERATIONS, _POPULATION, _ELITE = 10, 32, 8
#: The steps in each leg of a run, for each round. The last shows what fails only slowly.
_LEGS = (20, 20, 40), (20, 20, 40, 80), (20, 20, 40, 80, 240)
_FEWEST_STATES, _MOST_STATES = 12, 192
#: Learning takes about this many operations, and untraced steps count as this many each.
_OPERATIONS, _UNTRACED = 3 * 10**9, 1500
# Saving a state scores 1. These are the scores for lasting longer, and for each power of ten by
# which the plant moves less in a leg of the run.
_LASTING, _RESTING = 0.3, 0.01
# A gain is dropped unless that costs more than this.
_NEEDLESS = 0.002
_MOST_PAIRED, _MOST_DROPS = 7, 64


def fit(practice: Practice, starts: Array) -> Array:
    """Return a policy's gains. Each round explores with the last one's, and then improves them."""
    m, f = practice.space.size, len(practice.columns)
    steps = _OPERATIONS / (practice.weight or _UNTRACED * (1 + len(practice.course.rules.rules)))
    count = steps / (_GENERATIONS * _POPULATION * sum(map(sum, _LEGS)))
    count = int(np.clip(count, _FEWEST_STATES, _MOST_STATES))
    gains, states = np.zeros((m, f + 1)), starts
    # Starts may be drawn from all over the space. Those that last longest are the most like home.
    lived = practice.run(starts, gains, sum(_LEGS[0]))[2]
    homes = starts[lived >= np.quantile(lived, 0.75), practice.course.plant]
    fits = linear_fits(practice.course.model, homes, practice.columns) if f else []
    for turn, legs in enumerate(_LEGS):
        states = practice.explored(states, gains, 3 * count, 1 + 2 * turn)
        contest = _Contest(practice, practice.spread_out(states, 16 * count), count, legs)
        gains = contest.won([gains, *(each for fit in fits for each in fit.regulators(states))])
        gains = contest.improved(gains, 0.3 if turn else 1.0)
        gains = contest.pruned(gains) if turn else gains
    return gains


class _Contest:
    """Scores policies on some states. *Scaled* gains act on those states' standard scores."""

    def __init__(self, practice: Practice, states: Array, count: int, legs: Sequence[int]) -> None:
        self._practice, self._states, self._count, self._legs = practice, states, count, legs
        read = states[:, practice.columns]
        self._centre, self._scale = read.mean(axis=0), read.std(axis=0)
        self._scale[self._scale == 0] = 1.0

    def improved(self, gains: Array, spread: float) -> Array:
        draw, best = self._practice.generator, self._scaled(gains)
        # The elite's deviations stand for the covariance, at no cost in many dimensions.
        size = max(1.0, float(np.sqrt(np.square(best).mean())))
        mean, deviations, jitter = best, np.zeros((_ELITE, *best.shape)), spread * size
        states = self._drawn()
        for _ in range(_GENERATIONS):
            mixes = draw.normal(size=(_POPULATION, _ELITE)) / np.sqrt(_ELITE)
            tried = mean + np.tensordot(mixes, deviations, 1)
            tried += jitter * draw.normal(size=tried.shape)
            # How hard a policy acts may have to change many times over.
            tried[::2] *= draw.lognormal(0.0, 0.6, (_POPULATION // 2, len(best), 1))
            tried[0], tried[1] = best, mean
            scores = self._scores(self._raw(tried), states)
            order = np.argsort(-scores.mean(axis=1), kind="stable")
            # A state that tells the better policies apart is kept, and the rest are drawn anew.
            saves = scores[order[: 2 * _ELITE]] >= 1
            telling: Any = saves.any(axis=0) & ~saves.all(axis=0)
            if not telling.any() and np.ptp(scores.mean(axis=1)[order[:_ELITE]]) < _NEEDLESS:
                break
            states = np.where(telling[:, None], states, self._drawn())
            elite = tried[order[:_ELITE]]
            best, mean, deviations, jitter = (
                elite[0],
                elite.mean(axis=0),
                elite - mean,
                jitter * 0.7,
            )
        return self.won([gains, *self._raw(np.array([best, mean]))], 8)

    def won(self, tried: list[Array], times: int = 2) -> Array:
        scores = self._scores(np.array(tried), self._drawn(times)).mean(axis=1)
        return tried[int(scores.argmax())]

    def pruned(self, gains: Array) -> Array:
        """Drop what is not needed, since only exact zeros let a plant rest anywhere.

        Elements that steer together may have to go together, so a few are also dropped in pairs.
        """
        states, columns = self._drawn(4), range(gains.shape[1])
        best = self._scores(gains[None], states).mean()
        pairs = itertools.combinations(columns[:-1], 2) if len(columns) <= _MOST_PAIRED else ()
        drops: list[Any] = [(slice(None), [*pair, columns[-1]]) for pair in pairs]
        drops += [(slice(None), [column]) for column in columns]
        drops += [(row, [column]) for row in range(len(gains)) for column in columns]
        for rows, dropped in drops[:_MOST_DROPS]:
            tried = gains.copy()
            for column in dropped:
                if column < len(self._centre):
                    tried[rows, -1] += tried[rows, column] * self._centre[column]
                tried[rows, column] = 0.0
            if (tried == gains).all():
                continue
            if (score := self._scores(tried[None], states).mean()) >= best - _NEEDLESS:
                gains, best = tried, score
        return gains

    def _drawn(self, times: int = 1) -> Array:
        return self._practice.in_error(self._practice.drawn(self._states, times * self._count))

    def _scores(self, gains: Array, states: Array) -> Array:
        practice, each = self._practice, gains.repeat(len(states), axis=0)
        live, scores = np.arange(len(each)), np.zeros(len(each))
        states, rest = np.tile(states, (len(gains), 1)), np.zeros(len(each))
        for steps in self._legs:
            after, saved, lived = practice.run(states, each[live], steps)
            scores[live] += _LASTING * lived / sum(self._legs)
            moved = abs(after - states)[saved][:, practice.columns] / self._scale
            live, states = live[saved], after[saved]
            rest[live] -= np.log10(np.fmin(moved, 10.0) + 1e-9).sum(axis=1)
        scores[live] += 1 + _RESTING * rest[live] / (
            len(self._legs) * max(1, len(practice.columns))
        )
        return scores.reshape(len(gains), -1)

    def _scaled(self, gains: Array) -> Array:
        slopes = gains[:, :-1]
        return np.column_stack([slopes * self._scale, gains[:, -1] + slopes @ self._centre])

    def _raw(self, scaled: Array) -> Array:
        slopes = scaled[..., :-1] / self._scale
        return np.concatenate([slopes, scaled[..., -1:] - slopes @ self._centre[:, None]], axis=-1)
