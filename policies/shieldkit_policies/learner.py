"""What every learner offers: `learn`, being called as a controller, `save` and `load`."""

from __future__ import annotations

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import gymnasium as gym
import numpy as np

from shieldkit import ConfigError, InvalidInput, NotANumber
from shieldkit.audit.encoding import describe_space
from shieldkit.config.options import validate
from shieldkit.layers import single_spaces
from shieldkit.model_files import load_model, reading, save_model
from shieldkit.option_checks import require_whole
from shieldkit.spaces import observation_set, trees
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit.transitions.layout import space_from
from shieldkit_policies import episodes
from shieldkit_policies.settings import Settings

FORMAT = 1
_COUNTS = ("steps", "violations", "interventions", "restricted")

S = TypeVar("S", bound=Settings)


class Spaces(NamedTuple):
    """Stands in for the environment of an agent that only acts."""

    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]


class Learner(ABC, Generic[S]):
    """Learns in an environment, under whatever shield is among its wrappers.

    Args:
        env: The environment.
        seed: Decides the whole run, the environment included. No global generator is used.
        device: A torch device. "auto" is CUDA if there is one. Tables stay on the CPU.
        **settings: The hyperparameters, which each learner's settings class lists.

    Attributes:
        steps: The environment steps taken so far.
        episodes: The episodes finished so far.
        violations: As in `Episode`, over all steps. None if nothing counts them.
        interventions: As in `Episode`, over all steps.
        restricted: As in `Episode`, over all steps.
        random: The generator of all its random choices.
        metadata: Any JSON to be saved with the agent.
    """

    kind: ClassVar[str]
    settings_model: ClassVar[type[Any]]

    def __init__(self, env: Any, seed: int = 0, device: Any = "auto", **settings: Any) -> None:
        name = type(self).__name__
        require_whole(f"{name}: seed", seed, 0)
        self.settings: S = validate(self.settings_model, settings, Path.cwd(), f"{name}: ")
        self.observation_space, self.action_space = self._spaces_of(env)
        self.seed = int(seed)
        self.env: Any = None
        self.steps = self.interventions = self.restricted = 0
        self.violations: int | None = None
        self.episodes: list[episodes.Episode] = []
        self.metadata: dict[str, Any] = {}
        self.random = np.random.default_rng(seed)
        self._validator = observation_set(self.observation_space)
        self._build(device)
        if not isinstance(env, Spaces):
            self.attach(env)

    def attach(self, env: Any) -> Self:
        """Learn in this environment from now on. It must have the same spaces.

        The replay keeps its steps, each with the mask of its own time.
        """
        own = self.observation_space, self.action_space
        theirs = self._spaces_of(env)
        if list(map(describe_space, theirs)) != list(map(describe_space, own)):
            raise ConfigError(
                f"{type(self).__name__} observes {own[0]} and acts in {own[1]}, but this "
                f"environment has {theirs[0]} and {theirs[1]}"
            )
        self._connect(env)
        self.env = env
        return self

    def learn(
        self,
        steps: int | None = None,
        *,
        episodes: int | None = None,
        callback: Callable[[Self], Any] | None = None,
    ) -> Self:
        """Reset the environment, and learn for this many more steps or episodes.

        Whichever limit comes first ends it. `callback(agent)` is called after every step, and
        ends it by returning True. A vector environment may overshoot by part of a batch.
        """
        if self.env is None:
            raise ConfigError("this agent has no environment; pass env= to load, or call attach")
        if steps is None and episodes is None:
            raise InvalidInput("learn needs steps= or episodes=")
        last_step = self.steps + _limit("steps", steps)
        last_episode = len(self.episodes) + _limit("episodes", episodes)
        if steps == 0 or episodes == 0:
            return self
        for _ in self._practise(int(self.random.integers(2**31))):
            stop = callback is not None and callback(self)
            if stop or self.steps >= last_step or len(self.episodes) >= last_episode:
                break
        return self

    @abstractmethod
    def __call__(self, observation: Any) -> Any:
        """Return the greedy action. It is a proposal: only a shield makes it safe."""

    def save(self, path: str | os.PathLike[str], *, checkpoint: bool = False) -> None:
        """Write the agent. A `checkpoint` adds its episodes, optimiser, target network and replay.

        It is a safetensors file in format 1, whose kind is the learner's name. Its JSON metadata
        holds the spaces, settings, counts and generator state. Loading it never unpickles.
        """
        arrays = self.arrays(checkpoint)
        if checkpoint:
            arrays["episodes"] = episodes.as_array(self.episodes)
        metadata = {
            "observation_space": describe_space(self.observation_space),
            "action_space": describe_space(self.action_space),
            "settings": self.settings.model_dump(mode="json"),
            "seed": self.seed,
            "random": self.random.bit_generator.state,
            "counts": {name: getattr(self, name) for name in _COUNTS},
            "metadata": self.metadata,
        }
        save_model(path, self.kind, FORMAT, arrays, metadata)

    @classmethod
    def load(cls, path: str | os.PathLike[str], env: Any = None, device: Any = "auto") -> Self:
        """Read a saved agent. The file holds no shield: to learn on, pass a shielded `env`."""
        file = load_model(path, cls.kind, FORMAT)
        with reading(path):
            saved = file.metadata
            spaces = Spaces(*(space_from(saved[name]) for name in Spaces._fields))
            agent = cls(spaces, saved["seed"], device, **saved["settings"])
            agent.random.bit_generator.state = saved["random"]
            for name in _COUNTS:
                setattr(agent, name, saved["counts"][name])
            agent.metadata = dict(saved["metadata"])
            agent.episodes = episodes.from_array(file.arrays.pop("episodes", np.empty(0)))
            agent.restore(file.arrays)
        return agent if env is None else agent.attach(env)

    def copy_counts(self, other: Learner[Any]) -> None:
        """Take over another learner's counts, and share its list of episodes."""
        for name in (*_COUNTS, "episodes"):
            setattr(self, name, getattr(other, name))

    def _checked(self, observation: Any) -> Any:
        observation = self._validator.one(observation)
        if trees.has_nan(observation):
            raise NotANumber(f"{type(self).__name__}: NaN in the observation")
        return observation

    def _spaces_of(self, env: Any) -> tuple[gym.Space[Any], gym.Space[Any]]:
        if not isinstance(env, gym.Env | gym.vector.VectorEnv | Spaces):
            raise ConfigError(
                f"{type(self).__name__} needs an environment, as from gym.make; got {show(env)}"
            )
        return single_spaces(env)

    @abstractmethod
    def _build(self, device: Any) -> None:
        """Make the untrained table or network, or refuse the spaces."""

    @abstractmethod
    def _connect(self, env: Any) -> None:
        """Find the environment's shield, or refuse the environment."""

    @abstractmethod
    def _practise(self, seed: int) -> Iterator[None]:
        """Reset the environment and learn for ever, yielding after each of its steps."""

    @abstractmethod
    def arrays(self, checkpoint: bool) -> dict[str, Array]:
        """Return what was learnt, as a file holds it."""

    @abstractmethod
    def restore(self, arrays: dict[str, Array]) -> None:
        """Take back what `arrays` returned."""


def _limit(name: str, value: Any) -> float:
    if value is None:
        return math.inf
    if not isinstance(value, int | float | np.integer) or value < 0 or value % 1 != 0:
        raise InvalidInput(f"{name} must be a whole number, 0 or more; received {show(value)}")
    return int(value)
