"""From a table with a row for each moment to steps that never cross an episode's end."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shieldkit.errors import InvalidInput
from shieldkit.files import reading
from shieldkit.spaces.trees import Array
from shieldkit.transitions.layout import guess_action_space
from shieldkit.transitions.left_out import LeftOut
from shieldkit.transitions.tables import cells, grid, naming
from shieldkit.transitions.tables.cells import GOOD, Column
from shieldkit.transitions.tables.dates import read_times
from shieldkit.transitions.tables.options import Options
from shieldkit.transitions.tables.resampling import resample
from shieldkit.transitions.tables.sources import read_table
from shieldkit.transitions.tables.table import Table


class _Columns(NamedTuple):
    """The columns in use, by what they hold."""

    observations: list[Column]
    actions: list[Column]
    outcomes: list[Column]
    reward: Column | None
    terminated: Column | None
    truncated: Column | None

    @property
    def of_a_step(self) -> list[Column]:
        """Those that a row needs only if a step starts from it."""
        return [*self.actions, *self.outcomes, *(each for each in self[3:] if each is not None)]


class _Steps(NamedTuple):
    """Each step's row, the row of its outcome, and whether the next step carries on from it."""

    rows: Array
    outcomes: Array
    continued: Array
    seconds: float | None


def read_steps(frame: Any, options: Options) -> tuple[dict[str, Any], list[LeftOut]]:
    """Return the arguments of `Transitions`, and what was left out."""
    source = str(frame) if isinstance(frame, str | os.PathLike) else "the table"
    with reading(source, fault="is not a valid table"):
        table = read_table(frame, source, options)
        options.require_time()
        if not len(table):
            raise InvalidInput("it has no rows")
        try:
            return _arguments(table, options), table.left_out
        except InvalidInput as error:
            if not (options.finds_time and options.time and repr(options.time[0]) in str(error)):
                raise
            raise InvalidInput(
                f"{error}. That column was taken for the time. If each row comes one step after "
                "the one above, whatever it says, give time=[] (--time '')"
            ) from None


def _arguments(table: Table, options: Options) -> dict[str, Any]:
    labels = np.zeros(len(table), np.int64)
    if options.episode is not None:
        labels = cells.read_labels(table, options.episode)
    columns = _read_columns(table, options)
    if options.resample is None:
        steps = _row_by_row(table, labels, columns, options)
    else:
        columns, steps = _resampled(table, labels, columns, options)
    table.require_enough(len(steps.rows), options.max_left_out)

    rows, observed, acted = steps.rows, options.observation_space, options.action_space
    if acted is None:
        acted = naming.action_space_of(columns.actions)
    elif options.resample is None:
        naming.require_inside(table, columns.actions, rows, acted)
    outcomes = columns.outcomes or columns.observations
    terminated, truncated = (_flags(column, rows) for column in columns[4:])
    return {
        "observations": naming.values_of(columns.observations, rows, observed, "observation"),
        "actions": naming.values_of(columns.actions, rows, acted, "action"),
        "next_observations": naming.values_of(outcomes, steps.outcomes, observed, "outcome"),
        "rewards": None if columns.reward is None else columns.reward.values[rows],
        "terminated": terminated,
        "truncated": truncated | (~steps.continued & ~terminated),
        "observation_space": observed,
        "action_space": acted,
        "observation_names": naming.names_of(table, columns.observations, observed),
        "action_names": naming.names_of(table, columns.actions, acted),
        "step_seconds": steps.seconds,
    }


def _read_columns(table: Table, options: Options) -> _Columns:
    def several(read: Any, names: Sequence[Any]) -> list[Column]:
        return [read(table, name, options) for name in names]

    def single(read: Any, name: Any) -> Column | None:
        return None if name is None else read(table, name, options)

    observations = several(cells.read_observed, options.observation)
    actions = several(cells.read_numbers, options.action)
    outcomes = several(cells.read_observed, options.next_observation)
    order = naming.by_key(observations, options.observation_space)
    return _Columns(
        [observations[at] for at in order],
        [actions[at] for at in naming.by_key(actions, options.action_space)],
        [outcomes[at] for at in order] if outcomes else [],
        single(cells.read_single, options.reward),  # where -9999 may well be a penalty
        single(cells.read_flags, options.terminated),
        single(cells.read_flags, options.truncated),
    )


def _flags(column: Column | None, rows: Array) -> Array:
    return np.zeros(len(rows), bool) if column is None else column.values[rows]


def _usable(table: Table, columns: Sequence[Column], rows: Array) -> Array:
    return np.asarray(np.logical_and.reduce([column.usable(table, rows) for column in columns]))


def _row_by_row(table: Table, labels: Array, columns: _Columns, options: Options) -> _Steps:
    if options.time:
        times, every = read_times(table, labels, options), columns.observations + columns.of_a_step
        order, joined, seconds = grid.timed_runs(
            table, labels, times, every, columns.actions, options
        )
    else:
        order, joined, seconds = grid.untimed_runs(labels, options.step_seconds)
    if options.episode is not None and not columns.outcomes:
        alone = np.bincount(labels[order])[labels[order]] == 1
        table.note(options.episode, order[alone], "names a run of only this row")
    observed = _usable(table, columns.observations, order)
    if columns.outcomes:
        at = np.flatnonzero(observed & _usable(table, columns.of_a_step, order))
        continued = np.append((np.diff(at) == 1) & joined[at[:-1]], False)
        return _Steps(order[at], order[at], continued, seconds)

    # What follows an ending step is a new start, unless it is all that the run has left.
    final = np.append(np.diff(labels[order])[1:] != 0, True) & (options.episode is not None)
    for flags in (column for column in columns[4:] if column is not None):
        ended = joined & flags.values[order[:-1]] & ~final
        table.note(flags.name, order[:-1][ended], "ends an episode, and its outcome is not logged")
        joined = joined & ~ended
    at = np.flatnonzero(joined)
    at = at[_usable(table, columns.of_a_step, order[at]) & observed[at] & observed[at + 1]]
    return _Steps(order[at], order[at + 1], np.append(np.diff(at) == 1, False), seconds)


def _resampled(
    table: Table, labels: Array, columns: _Columns, options: Options
) -> tuple[_Columns, _Steps]:
    times = read_times(table, labels, options).values
    acted = options.action_space or naming.action_space_of(columns.actions)
    whole = np.flatnonzero(np.all([each.faults == GOOD for each in columns.actions], axis=0))
    if acted is None and len(whole):  # halfway between two gears is no gear
        acted = guess_action_space(naming.values_of(columns.actions, whole, None, "action"))
    actions = naming.as_switches(columns.actions, acted)
    observations = naming.as_switches(columns.observations, options.observation_space)
    new = resample(table, labels, times, observations, actions, columns.reward, options)
    reward = None if new.rewards is None else Column(options.reward, new.rewards, np.array(GOOD))
    continued = np.append(np.diff(new.starts) == 1, False)
    steps = _Steps(new.starts, new.starts + 1, continued, options.resample)
    return _Columns(new.observations, new.actions, [], reward, None, None), steps
