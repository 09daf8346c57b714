"""The options that the single and the vector environment share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from shieldkit.config.imports import import_callable
from shieldkit.envs.text_maps import MapSource
from shieldkit.envs.warehouse import floors
from shieldkit.envs.warehouse.orders import Reward, Scheduler, Scoring, random_orders
from shieldkit.envs.warehouse.site import MAX_TAXIS, Site, require_choice, require_count
from shieldkit.errors import ConfigError, suggest
from shieldkit.spaces.numbers import show

#: Given the site as the scripted taxis see it, returns their controller: observations [B, ...] to
#: actions [B, ...], both NumPy.
Traffic = Callable[[Site], Callable[[Any], Any]]

RENDER_MODES = ("rgb_array", "ansi")


@dataclass(frozen=True)
class Settings:
    """The keywords of `shieldkit/Warehouse-v0`. A function may be given as `"module:attribute"`.

    Attributes:
        size: The side of the floor, or (rows, columns). The presets are 11 (default), 21 and 41.
        layout: `"grid"` (default), `"aisle"` or `"shuttle"`.
        map: In place of those two, a text map: a path, text, or a list of rows.
        taxis: How many taxis are on the floor.
        traffic: Makes the controller of the taxis that actions do not drive.
        agents: How many taxis actions drive, the lowest-numbered: all, or with `traffic` one.
        control: `"discrete"` thrust, or `"continuous"` thrusters.
        ticks: Above 1, the continuous-state mode: a step's action is held for this many ticks.
        max_speed: In cells a step, on each axis.
        observation: `"vector"` or `"planes"`.
        on_crash: Whether a crash of a driven taxi makes the episode `"end"` or `"continue"`.
        episode_steps: The episode is truncated after this many steps.
    """

    size: int | Sequence[int] | None = None
    layout: str | None = None
    map: MapSource | None = None
    taxis: int = 1
    traffic: Traffic | None = None
    agents: int | None = None
    control: str = "discrete"
    ticks: int = 1
    max_speed: int = 2
    observation: str = "vector"
    on_crash: str = "end"
    episode_steps: int = 500
    scheduler: Scheduler = random_orders
    reward: Reward = field(default_factory=Scoring)
    render_mode: str | None = None

    @staticmethod
    def parse(options: Mapping[str, Any]) -> Settings:
        """Return the settings that these keywords give, or say which one is wrong."""
        names = [option.name for option in fields(Settings)]
        for name in options:
            if name not in names:
                raise ConfigError(f"the warehouse has no option {name!r}; {suggest(name, names)}")
        given = {name: value for name, value in options.items() if value is not None}
        for name in given.keys() & {"traffic", "scheduler", "reward"}:
            if isinstance(given[name], str):
                given[name] = import_callable(given[name], Path.cwd())
            if not callable(given[name]):
                raise ConfigError(f"{name} must be a function; received {show(given[name])}")
        settings = Settings(**given)
        require_choice("on_crash", settings.on_crash, ("end", "continue"))
        require_count("episode_steps", settings.episode_steps, 2**62)
        if settings.render_mode is not None:
            require_choice("render_mode", settings.render_mode, RENDER_MODES)
        return settings

    def site(self) -> Site:
        if self.map is None:
            size = 11 if self.size is None else self.size
            floor = floors.preset(size, "grid" if self.layout is None else self.layout)
        elif self.size is None and self.layout is None:
            floor = floors.from_map(self.map)
        else:
            raise ConfigError("a map brings its own size and layout; give either it or those")
        room = min(int(floor.reachable.sum()), MAX_TAXIS)
        require_count("taxis", self.taxis, room, " on this floor")
        agents = self.agents
        if agents is None:
            agents = self.taxis if self.traffic is None else 1
        require_count("agents", agents, self.taxis, ", the number of taxis")
        if self.traffic is None and agents < self.taxis:
            raise ConfigError(
                f"nobody drives {self.taxis - agents} of the taxis; pass traffic=, such as "
                '"shieldkit_policies:WarehouseExpert"'
            )
        if self.traffic is not None and agents == self.taxis:
            raise ConfigError(f"traffic has no taxi to drive; raise taxis above {agents}")
        physics = self.control, self.ticks, self.max_speed
        return Site(floor, int(self.taxis), range(agents), *physics, self.observation)
