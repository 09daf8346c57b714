"""The options that the single and the vector environment share."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator

from shieldkit.config.options import Config, Function, validate
from shieldkit.envs.warehouse import floors
from shieldkit.envs.warehouse.orders import REWARDS, Scoring, random_orders
from shieldkit.envs.warehouse.site import MAX_TAXIS, Site, require_choice
from shieldkit.errors import ConfigError
from shieldkit.option_checks import require_whole

RenderMode = Literal["rgb_array", "ansi"]


class Settings(Config):
    """The keywords of `shieldkit/Warehouse-v0`. A function may be given as `"module:attribute"`.

    Attributes:
        size: The side of the floor, or (rows, columns). The presets are 11 (default), 21 and 41.
        layout: `"grid"` (default), `"aisle"` or `"shuttle"`.
        map: In place of those two, a text map: a path, text, or a list of rows.
        taxis: How many taxis are on the floor.
        traffic: Given the site as the scripted taxis see it, returns their controller, from
            observations [B, ...] to actions [B, ...], both NumPy.
        agents: How many taxis actions drive, the lowest-numbered: all, or with `traffic` one.
        control: `"discrete"` thrust, or `"continuous"` thrusters.
        ticks: Above 1, the continuous-state mode: a step's action is held for this many ticks.
        max_speed: In cells a step, on each axis.
        observation: `"vector"`, `"planes"`, or `"local"` for a window around each driven taxi.
        on_crash: Whether a crash of a driven taxi makes the episode `"end"` or `"continue"`.
        episode_steps: The episode is truncated after this many steps.
        reward: `"events"` (default), `"progress"`, or a function of `Events`.
    """

    # What is `Any` here is checked with the floor and the site, since its limits depend on them.
    size: Any = None
    layout: Any = None
    map: Any = None
    taxis: Any = 1
    traffic: Function | None = None
    agents: Any = None
    control: Any = "discrete"
    ticks: Any = 1
    max_speed: Any = 2
    observation: Any = "vector"
    on_crash: Literal["end", "continue"] = "end"
    episode_steps: int = Field(500, ge=1, le=2**62)
    scheduler: Function = random_orders
    reward: Function = Scoring()
    render_mode: RenderMode | None = None

    @field_validator("reward", mode="before")
    @classmethod
    def _built_in(cls, reward: Any) -> Any:
        if not isinstance(reward, str) or ":" in reward:
            return reward
        require_choice("reward", reward, tuple(REWARDS))
        return REWARDS[reward]

    @staticmethod
    def parse(options: Mapping[str, Any]) -> Settings:
        """Return the settings that these keywords give, or say which one is wrong."""
        known = Settings.model_fields  # None stands for the default, but excuses no typo
        given = {k: value for k, value in options.items() if value is not None or k not in known}
        return validate(Settings, given, Path.cwd(), "the warehouse: ")

    def site(self) -> Site:
        if self.map is None:
            size = 11 if self.size is None else self.size
            floor = floors.preset(size, "grid" if self.layout is None else self.layout)
        elif self.size is None and self.layout is None:
            floor = floors.from_map(self.map)
        else:
            raise ConfigError("a map brings its own size and layout; give either it or those")
        room = min(int(floor.reachable.sum()), MAX_TAXIS)
        require_whole("taxis", self.taxis, 1, room, " on this floor")
        agents = self.agents
        if agents is None:
            agents = self.taxis if self.traffic is None else 1
        require_whole("agents", agents, 1, self.taxis, ", the number of taxis")
        if self.traffic is None and agents < self.taxis:
            raise ConfigError(
                f"nobody drives {self.taxis - agents} of the taxis; pass traffic=, such as "
                '"shieldkit_policies:WarehouseExpert"'
            )
        if self.traffic is not None and agents == self.taxis:
            raise ConfigError(f"traffic has no taxi to drive; raise taxis above {agents}")
        physics = self.control, self.ticks, self.max_speed
        return Site(floor, int(self.taxis), range(agents), *physics, self.observation)
