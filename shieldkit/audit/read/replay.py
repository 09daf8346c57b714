"""Deciding logged steps again, under another config.

The environment is never stepped. Each step is judged where the logged run really was, so a
constraint's state follows the action that was really executed, whatever the new config prefers.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from shieldkit.audit.read.changes import Replay
from shieldkit.audit.read.log import Log, Progress
from shieldkit.audit.read.naming import logged_options, logged_parameters
from shieldkit.audit.read.replayer import Replayer
from shieldkit.audit.read.sources import Source
from shieldkit.audit.read.spaces import GIVE_ENV, LoggedSpaces
from shieldkit.audit.read.stand_ins import StandIns
from shieldkit.config.shield_config import ShieldConfig, read_toml
from shieldkit.constraint import Constraint
from shieldkit.errors import ComponentError, ConfigError, ShieldWarning
from shieldkit.spaces.labels import name_and_unit
from shieldkit.wrappers import wrap


def replay(
    log: Source,
    config: Any,
    env: Any = None,
    *,
    run: str | None = None,
    top: int | None = 10,
    updates: bool = True,
    later: Iterable[Constraint] = (),
    progress: Progress | None = None,
    **options: Any,
) -> Replay:
    """Decide a log's steps again, and compare. Nothing is written, whatever the config says.

    Only a log with `every_step` can show what would be newly blocked. Nothing that a log names is
    imported.

    Args:
        log: Files, folders or gzip files.
        config: The new shield, as `wrap` takes it: a TOML file, a `ShieldConfig` or constraints.
        env: An environment like the logged one, for constraints that read from it. Without one,
            the spaces are those of the log's first run.
        run: Only this run: the start of its id, or `"last"`.
        top: How many changes of each kind to list. None lists all.
        updates: Make each logged update to the new shield too, at the same step. Parameters that
            are given here keep their values.
        later: The constraints that updates brought, unless they are rules in words.
        progress: Called now and then with the fraction that has been read.
        **options: Options of `wrap`, such as `fallback`. A list of constraints gets each run's
            logged names and parameters, unless these say otherwise.
    """
    if isinstance(config, str | os.PathLike):
        tables = read_toml(Path(config))
        tables.pop("violation", None)  # nothing is stepped, so its module need not be at hand
        config = ShieldConfig(tables, Path(config))
    source = Log(log, run, progress)
    records = iter(source)
    first = next(records)
    where = LoggedSpaces(first) if env is None else env
    given = options.get("parameters") or {}
    pinned = {name_and_unit(text, "parameters")[0] for text in given}
    as_logged = not isinstance(config, ShieldConfig)
    if as_logged and first["event"] == "start":
        options = logged_options(first) | options
        if isinstance(given, Mapping):
            options["parameters"] = {**logged_parameters(first, pinned), **given} or None
    if updates and first.get("history"):  # a timing rule that joins will ask for as many steps
        options = {"history": first["history"]} | options
    try:
        # In shadow mode a shield gives its verdict, and then lets state follow what it was handed.
        ours = {"audit": None, "shadow": True, "deadline": None}
        wrapped = wrap(where, config, **options | ours)
    except (ConfigError, ComponentError) as error:
        if env is None:
            raise type(error)(f"{error}. If it reads the environment, {GIVE_ENV}") from error
        raise
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ShieldWarning)  # each shows as a change, with its error
        stand_ins = StandIns(wrapped.shield, where, pinned, later, as_logged)
        return Replayer(source, wrapped, stand_ins, top, updates).run(chain([first], records))
