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
    """The keywords of `shieldkit/Warehouse-v0`. A function may be given as `"module:attribute"`."""

    # What is `Any` here is checked with the floor and the site, since its limits depend on them.
    size: Any = None
    """The side of the floor, or (rows, columns), from 5 to 1,000. The default is 11."""
    layout: Any = None
    """`"grid"`, the default, is an open floor. `"aisle"` has racks with lanes two cells wide, and
    `"shuttle"` has rails one cell wide."""
    map: Any = None
    """In place of `size` and `layout`, a text map: a UTF-8 file's path, text, or a list of rows."""
    taxis: Any = 1
    """How many taxis are on the floor, up to 16,384. Sizes 11, 21 and 41 suit 8, 24 and 64."""
    traffic: Function | None = None
    """Given a `Site`, returns the controller of the scripted taxis. That maps a batch of vector
    observations to a batch of actions, in NumPy."""
    agents: Any = None
    """How many taxis the action drives, the lowest-numbered: all, or with `traffic` one."""
    control: Any = "discrete"
    """`"discrete"` thrust, or `"continuous"` thrusters."""
    ticks: Any = 1
    """1, 2, 4 or 8. The action is held for this many ticks of physics."""
    max_speed: Any = 2
    """In cells a step on each axis, from 1 to 4."""
    observation: Any = "vector"
    """`"vector"`, `"planes"` or `"local"`."""
    on_crash: Literal["end", "continue"] = "end"
    """Whether a driven taxi's crash terminates the episode."""
    episode_steps: int = Field(500, ge=1, le=2**62)
    """When the episode is truncated. `gym.make`'s own `max_episode_steps` can only shorten it."""
    scheduler: Function = random_orders
    """`scheduler(floor, requests, generator)` returns a target cell for each request, [K, 2]. The
    default draws evenly."""
    reward: Function = Scoring()
    """`"events"` is `Scoring()`, and `"progress"` is `Scoring(progress=1)`. A function of `Events`
    returns each taxi's reward, [B, taxis]."""
    render_mode: RenderMode | None = None
    """`"rgb_array"` or `"ansi"`."""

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
