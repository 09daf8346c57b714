"""`Transitions`: the steps that models are fitted to."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from shieldkit.errors import InvalidInput
from shieldkit.files import reading
from shieldkit.spaces import MixedActions, action_set, trees
from shieldkit.spaces.layout import Space, leaves_of, parts_of, require_numbers
from shieldkit.spaces.numbers import numbers, show
from shieldkit.spaces.trees import Array
from shieldkit.transitions import datasets, layout, names, npz
from shieldkit.transitions.left_out import LeftOut

#: The attributes that have a row for each step.
FIELDS = (
    "observations",
    "actions",
    "next_observations",
    "rewards",
    "terminated",
    "truncated",
    "episodes",
)


class Transitions:
    """A log of steps: an observation, the action that was executed, and what followed.

    Its arrays are read-only, have a row for each step, and are named as the arguments are.
    `log[rows]` selects by a slice, indices or a mask, and `a + b` joins two logs.

    Args:
        observations: `[N, ...]`, a dict or tuple of such arrays, or a list of N dicts.
        actions: `[N, ...]` as they were executed, or a dict or tuple of such arrays. A tuple needs
            its `action_space`.
        next_observations: What followed each action, before any reset.
        rewards: `[N]`. NaN where they are not known, which is the default.
        terminated: `[N]` bools, as in Gymnasium.
        truncated: `[N]` bools, as in Gymnasium.
        episodes: `[N]` labels. An episode ends where the label changes, where a step is terminated
            or truncated, and where a row does not start from the previous row's outcome.
        observation_space: By default `Discrete` for one integer a row that spans at most 65,536,
            and otherwise an unbounded `Box`. A model that was fitted to a wrong guess is refused
            when it joins a shield, so give the spaces if you have them.
        action_space: By default discrete for integers that span at most 32, and otherwise an
            unbounded `Box`.
        observation_names: As `Shield` takes them, such as `["level [m]"]`.
        action_names: The same for the action.
        step_seconds: The length of a step.

    Attributes:
        episodes: `[N]`, numbering the episodes from 0 in order.
        names: Those of the last three arguments that are known, for `Shield(..., **log.names)`.
        left_out: What gave no step when the log was read, and why. It is not saved.

    Examples:
        >>> import shieldkit as sk
        >>> log = sk.Transitions([0.0, 0.1, 5.0], [1.0, 0.5, -1.0], [0.1, 0.15, 4.9])
        >>> log.episodes.tolist()
        [0, 0, 1]
    """

    left_out: tuple[LeftOut, ...] = ()

    def __init__(
        self,
        observations: Any,
        actions: Any,
        next_observations: Any,
        rewards: ArrayLike | None = None,
        terminated: ArrayLike | None = None,
        truncated: ArrayLike | None = None,
        *,
        episodes: ArrayLike | None = None,
        observation_space: Space | None = None,
        action_space: Space | None = None,
        observation_names: Any = None,
        action_names: Any = None,
        step_seconds: float | None = None,
    ) -> None:
        if isinstance(actions, list) and actions and isinstance(actions[0], dict):
            actions = layout.batched(actions, len(actions))
        if action_space is not None and parts_of(action_space) is not None:
            actions, size = _by_part(actions, MixedActions(action_space))
        else:
            guessed = layout.guess_action_space(actions)
            action_space = guessed if action_space is None else action_space
            size = len(np.asarray(trees.leaves(actions)[0] if type(actions) is dict else actions))
        if not isinstance(observation_space, spaces.Tuple):
            observations = layout.batched(observations, size)
            next_observations = layout.batched(next_observations, size)
        self.action_space = action_space
        if observation_space is None:
            observation_space = layout.guess_observation_space(observations, next_observations)
        self.observation_space = space = observation_space
        require_numbers(space, "a log", InvalidInput)
        action_set(self.action_space)  # raises for a space that no shield takes

        self.observations: Any = layout.conform(observations, space, size, "observations")
        self.next_observations: Any = layout.conform(
            next_observations, space, size, "next_observations"
        )
        self.actions: Any = layout.conform(actions, self.action_space, size, "actions")
        self._require_actions_in_bounds()
        rewards = np.full(size, np.nan) if rewards is None else rewards
        self.rewards = layout.frozen(numbers(rewards, (size,), "rewards").astype(np.float64))
        self.terminated = layout.flags(terminated, size, "terminated")
        self.truncated = layout.flags(truncated, size, "truncated")
        self.episodes = self._number_episodes(episodes)
        self.names = names.checked(
            self._spaces(),
            step_seconds,
            observation_names=observation_names,
            action_names=action_names,
        )

    @classmethod
    def from_table(
        cls,
        frame: Any,
        observation: str | Sequence[str],
        action: str | Sequence[str],
        episode: str | None = None,
        *,
        time: str | Sequence[str] | None = None,
        reward: str | None = None,
        terminated: str | None = None,
        truncated: str | None = None,
        next_observation: str | Sequence[str] | None = None,
        observation_space: Space | None = None,
        action_space: Space | None = None,
        decimal: str = ".",
        thousands: str | None = None,
        encoding: str = "utf-8-sig",
        states: Mapping[str, Sequence[Any] | Mapping[Any, float]] | None = None,
        sentinels: Sequence[float] | None = None,
        time_format: str | None = None,
        timezone: str | None = None,
        step_seconds: float | str | None = None,
        jitter: float | None = None,
        resample: float | str | None = None,
        max_gap: float | str | None = None,
        max_left_out: float = 0.5,
    ) -> Transitions:
        """Read a data frame, a dict of columns, a CSV file or Parquet, with a row for each moment.

        A row holds an observation and the action taken on it. Its outcome is the episode's next
        row, so an episode's last row gives only its observation. A column may be named in any
        case, with or without its unit: `room_temp` finds `Room temp (°C)`.

        Args:
            frame: The table or its path. A folder is read as Parquet files. A data frame's index
                counts as a column. A table with a row for each tag needs `DataFrame.pivot` first.
            observation: The columns that are observed. A cell may hold a vector.
            action: The columns of the action.
            episode: The column that labels the runs. Runs may be interleaved, so no label may be
                used for two. By default the table is one run.
            time: A column of numbers, durations or dates, or the two columns of a date and a time
                of day. By default it is the first column of dates that mostly differ, unless rows
                hold their own outcome. With `[]`, or no such column, each row is taken to come one
                step after the one above.
            reward: The column of what the row's action earned.
            terminated: The column that says whether the row's action ended the episode. Such a row
                makes a step only if its outcome is known: from `next_observation`, or as the last
                row of the same `episode`.
            truncated: The same, for an episode that was cut short.
            next_observation: The columns of the outcome, if each row holds its own.
            observation_space: The space that the columns fill. They fill a `Dict` by name if their
                names are its keys, and otherwise part after part.
            action_space: The same for the action. By default states alone are `Discrete` or
                `MultiDiscrete`, and states beside amounts make a `Dict` with a key for each column.
            decimal: The decimal mark, `"."` or `","`.
            thousands: The mark between thousands, if there is one.
            encoding: That of a CSV file, such as `"cp1252"`.
            states: By column, the words that stand for 0, 1, 2 and so on, as in
                `{"mode": ["OFF", "HEAT", "COOL"]}`, or an amount for each word, as in
                `{"fan": {"OFF": 0, "FULL": 100}}`. `{"pump": [0, 1]}` makes states of numbers.
            sentinels: The codes for a missing value, in place of the usual ones such as -9999.
                With any list, even an empty one, lone spikes are kept.
            time_format: As for `strptime`. It is needed where day and month could be swapped.
            timezone: That of dates with no offset, such as `"Europe/Berlin"`.
            step_seconds: The length of a step. By default it is the commonest interval, if the
                times are dates or have a unit, as in `t [ms]`.
            jitter: By what share of a step an interval may differ from it. The default is 0.1, or
                up to 0.5 for a clock that is loose throughout.
            resample: Make steps of this length, in seconds or as in `"15 min"`, from rows that come
                at any times. Observations are interpolated, and a state keeps its last value. An
                action is its mean over the step, where a blank means no change. Rewards are summed.
                A step in which an action's state changes is left out. Steps start at multiples of
                their length, counted from midnight for dates.
            max_gap: How far apart the rows and readings that resampling joins may be. The default
                is 1.1 steps.
            max_left_out: The share of faulty rows above which the table is refused.
        """
        given = {key: value for key, value in locals().items() if key not in ("cls", "frame")}
        from shieldkit.transitions.tables.options import Options  # loads pandas
        from shieldkit.transitions.tables.steps import read_steps

        source = frame if isinstance(frame, str | os.PathLike) else "the table"
        return cls._of(read_steps(frame, Options(**given)), source, {})

    @classmethod
    def from_dataset(
        cls,
        dataset: Any,
        *,
        observation_space: Space | None = None,
        action_space: Space | None = None,
    ) -> Transitions:
        """Read a Minari dataset, or a dict of arrays as D4RL gives it.

        A space that is given takes the place of the one that is stored or would be guessed.
        """
        with reading("the dataset", fault="is not valid"):
            steps = datasets.from_object(dataset)
        return cls._of(steps, "the dataset", _given(observation_space, action_space))

    @classmethod
    def concatenate(cls, logs: Iterable[Transitions]) -> Transitions:
        """Join logs and keep their episodes apart. Their spaces, units and steps must agree."""
        logs = list(logs)
        if not logs or not all(isinstance(log, Transitions) for log in logs):
            raise InvalidInput(f"expected one or more sk.Transitions; received {show(logs)}")
        for key, space in logs[0]._spaces().items():
            for log in logs[1:]:
                if getattr(log, key) != space:
                    raise InvalidInput(
                        f"cannot join logs of {space} and of {getattr(log, key)}; give both the "
                        f"same {key}="
                    )
        fields = {key: layout.concatenate([getattr(log, key) for log in logs]) for key in FIELDS}
        fields["episodes"] = np.concatenate(
            [log.episodes * len(logs) + number for number, log in enumerate(logs)]
        )
        shared = logs[0]._spaces()
        whole = cls(**fields, **shared, **names.joined(shared, [log.names for log in logs]))
        whole.left_out = tuple(entry for log in logs for entry in log.left_out)
        return whole

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        observation_space: Space | None = None,
        action_space: Space | None = None,
    ) -> Transitions:
        """Read what `save` wrote, arrays in an npz or HDF5 file, or a Minari or LeRobot folder.

        A space that is given takes the place of the one that is stored or would be guessed.
        """
        given, place = _given(observation_space, action_space), Path(path).expanduser()
        with reading(path):
            if place.is_dir():
                steps = datasets.read_folder(place, given)
            elif place.suffix.lower() in datasets.HDF5 and not zipfile.is_zipfile(place):
                steps = datasets.read_hdf5(place, str(path))
            else:
                steps = npz.read(path)
        return cls._of(steps, path, given)

    @classmethod
    def _of(cls, steps: datasets.Steps, source: Any, given: dict[str, Space]) -> Transitions:
        arguments, left_out = steps
        for key, space in given.items():
            arguments[key] = space
            if (own := key.replace("space", "names")) in arguments:
                arguments[own] = names.fitting({key: space}, own, arguments[own])
        try:
            log = cls(**arguments)
        except InvalidInput as error:
            raise InvalidInput(f"{source}: {error}") from None
        log.left_out = tuple(left_out)
        return log

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an npz file, atomically and under exactly this name."""
        npz.write(path, {key: getattr(self, key) for key in FIELDS}, self._spaces(), self.names)

    @property
    def episode_count(self) -> int:
        """How many episodes the log has."""
        return int(self.episodes[-1]) + 1

    def __len__(self) -> int:
        return len(self.rewards)

    def __getitem__(self, rows: slice | ArrayLike) -> Transitions:
        """Return the log of some rows: a slice, indices, or a mask."""
        index = np.atleast_1d(np.arange(len(self))[rows])  # type: ignore[index]
        if not len(index):
            raise InvalidInput("a log needs at least one step, and this selection has none")
        fields = {key: trees.take(getattr(self, key), index) for key in FIELDS}
        return type(self)(**fields, **self._spaces(), **self.names)

    def __add__(self, other: Transitions) -> Transitions:
        return self.concatenate([self, other])

    def __repr__(self) -> str:
        lines = [f"Transitions({len(self):,} steps in {self.episode_count:,} episodes)"]
        return "\n  left out: ".join([*lines, *map(str, self.left_out)])

    def _spaces(self) -> dict[str, Any]:
        return {"observation_space": self.observation_space, "action_space": self.action_space}

    def _require_actions_in_bounds(self) -> None:
        # A command that the plant saturated would teach a gain that is too small.
        parts = zip(leaves_of(self.action_space).values(), trees.leaves(self.actions), strict=True)
        for box, actions in parts:
            if isinstance(box, spaces.Box):
                real = np.issubdtype(box.dtype, np.floating)
                with np.errstate(over="ignore"):
                    cast = actions.astype(box.dtype) if real else actions
                inside = (cast >= box.low) & (cast <= box.high) & (real or actions % 1 == 0)
                rule = f"actions must be in {box}, so clip them as the plant did"
                layout.require_rows(inside, actions, rule)

    def _number_episodes(self, labels: ArrayLike | None) -> Array:
        size = len(self)
        ends = (self.terminated | self.truncated)[:-1]
        pairs = zip(*map(trees.leaves, (self.observations, self.next_observations)), strict=True)
        for before, after in pairs:
            ends |= (before[1:] != after[:-1]).any(axis=tuple(range(1, before.ndim)))
        if labels is not None:
            labels = np.asarray(labels)
            if labels.shape != (size,):
                raise InvalidInput(
                    f"episodes must have shape ({size},); received shape {labels.shape}"
                )
            ends |= labels[1:] != labels[:-1]
        return layout.frozen(np.concatenate([[0], np.cumsum(ends)]))


def _given(observation_space: Space | None, action_space: Space | None) -> dict[str, Space]:
    given = {"observation_space": observation_space, "action_space": action_space}
    return {key: space for key, space in given.items() if space is not None}


def _by_part(actions: Any, space: MixedActions) -> tuple[Any, int]:
    """Return nested actions and their number. A table has a column for each of their elements."""
    if isinstance(actions, np.ndarray):
        rows = numbers(actions, None, "actions").astype(np.float64)
        actions = space.value(
            space.parse(rows[:, None] if rows.ndim == 1 else rows, len(rows), "actions")
        )
    if not (size := space.batch_size(actions)):
        raise InvalidInput("actions must have one row for each step; received none")
    return actions, size
