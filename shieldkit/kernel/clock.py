"""Where each environment is in its run, and the seeded draw that belongs to that place."""

from __future__ import annotations

from typing import Any

import numpy as np

from shieldkit.spaces.trees import Array

_WORD = 2**64 - 1
_FEW = 12  # environments, which Python's integers serve sooner than NumPy's


def scramble(origin: Any, count: Any) -> Any:
    """Return output `count` of the SplitMix64 generator, for Python ints or uint64 arrays.

    Export translates this to C.
    """
    word = (origin + (count + 1) * 0x9E3779B97F4A7C15) & _WORD
    word = ((word ^ (word >> 30)) * 0xBF58476D1CE4E5B9) & _WORD
    word = ((word ^ (word >> 27)) * 0x94D049BB133111EB) & _WORD
    return word ^ (word >> 31)


class Clock:
    """Counts steps and episodes by environment.

    A draw is a function of the seed, the environment and its step count. It uses nothing up, so
    `commit=False` changes nothing, and a row draws the same alone as in a batch.
    """

    #: Views of the arrays, which are quicker for one element.
    tick: memoryview
    episode: memoryview
    start: memoryview
    #: Whether anything has asked for a draw. If not, the log need not hold them.
    drawn = False

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.size = 0  #: how many environments there are
        self._latest_seed = -1  # that of the last reset of all environments, for those added later
        self.ticks: Array = np.zeros(0, np.uint64)  # committed decisions since the last seeding
        self._episodes: Array = np.zeros(0, np.int64)
        self._starts: Array = np.zeros(0, np.uint64)  # the tick at which the episode began
        self._origins: Array = np.zeros(0, np.uint64)
        self.grow(1)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | dict.fromkeys(("tick", "episode", "start"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._lengthen(0)  # out of the pickle's buffer, which may be read-only

    def grow(self, size: int) -> None:
        """Make room for environments `0 .. size - 1`. The arrays grow by doubling."""
        if size > len(self.ticks):
            self._lengthen(max(size - len(self.ticks), len(self.ticks)))
        if size > self.size:
            self._seed(np.arange(self.size, size), self._latest_seed + 1)
            self.size = size

    def reset(self, rows: Array | None, seed: int | None) -> None:
        """Begin a new episode in those of these environments that have taken a step."""
        if (self.size if rows is None else len(rows)) <= _FEW:
            for row in range(self.size) if rows is None else rows.tolist():
                self.episode[row] += self.tick[row] > self.start[row]
                self.start[row] = self.tick[row]
        else:
            at = slice(self.size) if rows is None else rows
            self._episodes[at] += self.ticks[at] > self._starts[at]
            self._starts[at] = self.ticks[at]
        if seed is not None:
            if rows is None:
                rows, self._latest_seed = np.arange(self.size), seed
            self.ticks[rows] = self._starts[rows] = 0
            self._seed(rows, seed + 1)

    def position(self, row: int) -> tuple[int, int]:
        """Return the episode, and the step within it, of the environment's next decision."""
        return self.episode[row], self.tick[row] - self.start[row]

    def positions(self) -> tuple[Array, Array]:
        """As `position`, for every environment."""
        steps = (self.ticks - self._starts).astype(np.int64)
        return self._episodes[: self.size].copy(), steps[: self.size]

    def arrays(self) -> dict[str, Array]:
        """Return the arrays themselves, which with the `seeds` are all that there is to save."""
        names = "ticks", "episodes", "starts", "origins"
        return dict(
            zip(names, (self.ticks, self._episodes, self._starts, self._origins), strict=True)
        )

    @property
    def seeds(self) -> tuple[int, ...]:
        return self.seed, self._latest_seed

    @seeds.setter
    def seeds(self, seeds: tuple[int, ...]) -> None:
        self.seed, self._latest_seed = seeds

    def draw(self, row: int) -> float:
        """Return a uniform number in [0, 1) for the environment's next decision."""
        self.drawn = True
        draw: float = (scramble(self._origins.item(row), self.tick[row]) >> 11) * 2.0**-53
        return draw

    def origin(self, row: int) -> int:
        """Return the origin from which `scramble` gives the environment's draws."""
        return int(self._origins.item(row))

    def draws(self, rows: Array) -> Array:
        if len(rows) <= _FEW:
            return np.array([self.draw(row) for row in rows.tolist()])
        self.drawn = True
        words = scramble(self._origins.take(rows), self.ticks.take(rows))
        draws: Array = (words >> 11).view(np.int64) * 2.0**-53
        return draws

    def _lengthen(self, spare: int) -> None:
        arrays = (np.pad(array, (0, spare)) for array in self.arrays().values())
        self.ticks, self._episodes, self._starts, self._origins = arrays
        self.tick, self.episode, self.start = (
            self.ticks.data,
            self._episodes.data,
            self._starts.data,
        )

    def _seed(self, rows: Array, seed: int) -> None:
        self._origins[rows] = scramble(scramble(self.seed, seed), rows.astype(np.uint64))
