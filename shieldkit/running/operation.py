"""The methods of a shield that change it, or tell it of what happened without it."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from shieldkit.arguments import checked_row, listed
from shieldkit.constraint import Context
from shieldkit.errors import ConfigError, InvalidInput, ShieldError
from shieldkit.kernel.gate import Gate
from shieldkit.kernel.inputs import Case
from shieldkit.pickling import CloudPickled
from shieldkit.running import updates
from shieldkit.running.setup import Setup
from shieldkit.spaces.parameters import Values


class Operation(CloudPickled):
    """The part of `Shield` that is for running it. Any thread may call these methods.

    Attributes:
        observes: Whether any constraint learns from outcomes. If not, `observe` can be skipped.
        soft: The names of the constraints that may give way.
    """

    def __init__(self, gate: Gate, setup: Setup, fixed: Mapping[str, Any]) -> None:
        self._gate, self._setup, self._fixed = gate, setup, fixed
        self._spaces: Context = gate.blueprint.spaces
        self._changing, self._loaded = _Mutex(), False
        self._follow()

    @property
    def history(self) -> int:
        """How many of the latest steps it keeps, for timing rules that an update adds."""
        history = self._gate.standing.history
        return 0 if history is None else history.steps

    def update(
        self,
        config: Any = None,
        *,
        parameters: Mapping[str, Any] | None = None,
        constraints: Any = None,
        env: Any = None,
    ) -> None:
        """Change the shield between two decisions. If this raises, nothing has changed.

        A constraint whose name and definition stay keeps its state and what it has learnt. A new
        one with state takes it from the latest steps, or the update is refused.

        Args:
            config: A TOML file or a `ShieldConfig`, for its constraints, parameters, projector,
                scorers and fallback.
            parameters: New values for some parameters. Beside constraints, it may add some.
            constraints: All the constraints from now on.
            env: The environment, for components that read from it, if the shield's own is gone.
        """
        if config is not None and not _is_config(config):
            if constraints is None and not isinstance(config, Mapping):
                return self.update(parameters=parameters, constraints=config, env=env)
            raise ConfigError("update takes a config's path, or parameters=, or constraints=")
        if config is not None and constraints is not None:
            raise ConfigError("update takes a config or constraints, and not both")
        if config is parameters is constraints is None:
            raise ConfigError("update needs parameters=, constraints= or a config")
        with self._between_decisions("update"):
            old = new = self._setup
            env, blueprint = self._env(env), self._gate.blueprint
            values, declared = blueprint.parameters, old.declared
            if config is not None:
                from shieldkit.running.configs import configured  # loads pydantic

                log = self._gate.log
                fixed = {**self._fixed, "audit": log and log.options}
                new, given = configured(config, old, self._spaces, env, fixed)
                values, declared = (each.changed(given, True) for each in (values, declared))
            elif constraints is not None:
                sourced = {"config", "config_file"} if "config_file" in old.metadata else ()
                new = replace(
                    old,
                    constraints=updates.as_given(listed(constraints), old, blueprint),
                    metadata={k: v for k, v in old.metadata.items() if k not in sourced},
                )
            values = values.changed(parameters, adding=new is not old)
            if new is not old:
                first = old.first or old.marks(blueprint, old.declared)
                new = replace(new, declared=_with_added(declared, values), first=first)
            try:
                updates.update(self._gate, old, new, values, env, self._follow)
            finally:
                self._setup = old if self._gate.blueprint is blueprint else new
        return None

    def save_state(self, path: str | os.PathLike[str]) -> None:
        """Write all that later decisions depend on to a file, which is either whole or untouched.

        That is each environment's state, clock, doubt and awaited outcome, the latest steps, the
        parameters that were updated, and what the constraints have learnt.
        """
        from shieldkit.running import restarts  # loads safetensors

        with self._between_decisions("save_state"):
            restarts.save(self._gate, self._setup, path)

    def load_state(
        self,
        path: str | os.PathLike[str],
        *,
        max_age: float | None = None,
        accept_outdated: bool = False,
    ) -> None:
        """Go on from a saved state. Call it after `reset`, which would begin a new episode.

        No step passes while a shield is down, so downtime never satisfies `held`.

        Args:
            max_age: A state that was saved more seconds ago than this is outdated.
            accept_outdated: Load a state although steps are known to have followed it.

        Raises:
            InvalidInput: The file is damaged, another shield's or outdated. Nothing has changed.
        """
        from shieldkit.running import restarts

        with self._between_decisions("load_state"):
            restarts.load(self._gate, self._setup, path, self._env(None), max_age, accept_outdated)
            self._loaded = True

    def override(self, observation: Any, action: Any, *, row: int | None = None) -> None:
        """Remember and log a step in which someone else acted. The action is not judged.

        It counts as that step's executed action, so call this in place of `filter`.
        """
        self._gate.override(self._executed(observation, action, row))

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
            gate.standing.grow(checked_row(row) + 1)
            gate.stats.add_violation(fields.get("harms", ()))
            if gate.log is not None:
                gate.write(gate.log.event, "violation", row, fields)
        if error is not None:
            gate.tolerate(error)

    def _refuse_to_forget(self) -> None:
        """Raise if a wrapper's first reset would end an episode that `load_state` has restored."""
        gate = self._gate
        if self._loaded and gate.monitors.committers and gate.standing.clock.positions()[1].any():
            raise InvalidInput(
                "this reset would erase the timers that load_state has restored; call reset first, "
                "and load_state after it. To begin a new episode, call shield.reset() before this"
            )

    def _executed(self, observation: Any, action: Any, row: int | None) -> Case:
        spaces = self._spaces
        if spaces.actions.mixed:
            action = spaces.actions.flatten(action, None, "the action")
        given = spaces.observations.one(observation), spaces.actions.parse_one(action, "the action")
        return Case(spaces, *given, None if row is None else checked_row(row))

    def _follow(self) -> None:
        # Attributes, since a wrapper reads them in every step.
        self.observes = bool(self._gate.monitors.observers)
        self.soft: frozenset[str] = self._gate.blueprint.soft

    def _env(self, given: Any) -> Any:
        known = self._setup.env
        return known() if given is None and known is not None else given

    @contextmanager
    def _between_decisions(self, method: str) -> Iterator[None]:
        if self._gate.is_busy_here() or self._changing.holder == threading.get_ident():
            raise InvalidInput(
                f"{method} was called from within the shield, as by a rule or a signal handler; "
                "call it between two steps, or from another thread"
            )
        with self._changing.lock:
            self._changing.holder = threading.get_ident()
            try:
                yield
            finally:
                self._changing.holder = None


class _Mutex:
    """Lets one update, save or load run at a time. A copy of it is free."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.holder: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Mutex, ()


def _is_config(given: Any) -> bool:
    return isinstance(given, str | os.PathLike) or hasattr(given, "wrapper_options")


def _with_added(declared: Values, values: Values) -> Values:
    added = {name: value for name, value in values.named().items() if name not in declared.columns}
    return declared.changed(added, adding=True)
