"""How each kind of environment is copied, and how its state is taken and put back.

A snapshot is bytes, so it shares no memory with the real environment, and two can be compared.
Nothing here writes to a real environment, or calls its `step` or `reset`.
"""

from __future__ import annotations

import io
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.simulator.draws import OTHER_GENERATORS, CalmGenerator

_CARTPOLE = "gymnasium.envs.classic_control.cartpole.CartPoleEnv"
#: By class: the attributes that a step changes, the state vector first, or () for all of them; and
#: how to read the observation.
_PLAIN: dict[str, tuple[tuple[str, ...], Callable[[Any], Any] | None]] = {
    _CARTPOLE: (("state", "steps_beyond_terminated"), lambda env: env.state),
    **{
        f"gymnasium.envs.classic_control.{path}": (("state",), observe)
        for path, observe in {
            "acrobot.AcrobotEnv": lambda env: env._get_ob(),
            "pendulum.PendulumEnv": lambda env: env._get_obs(),
            "mountain_car.MountainCarEnv": lambda env: env.state,
            "continuous_mountain_car.Continuous_MountainCarEnv": lambda env: env.state,
        }.items()
    },
    "shieldkit.envs.point_mass.PointMassEnv": (("_state",), lambda env: env._state),
    "shieldkit.envs.heat_pump.HeatPumpEnv": ((), None),
}
#: Attributes that never change, which the copy shares, and those for rendering, which it lacks.
_SHARED = "observation_space", "action_space", "spec", "metadata"
_BLANK = "render_mode", "screen", "clock", "surf", "mujoco_renderer", "_np_random_seed"


class Unsuitable(Exception):
    """Completes the words "the environment cannot be simulated:"."""


class Snapshots(ABC):
    """One real environment and its private copy.

    Attributes:
        private: The copy, which is unwrapped and does not render.
        calm: What the copy draws from.
    """

    private: Any

    def __init__(self, real: Any) -> None:
        self.real, self.calm = real, CalmGenerator()

    @abstractmethod
    def take(self, env: Any) -> bytes:
        """Return the state of the real environment or of the copy."""

    @abstractmethod
    def restore(self, snapshot: bytes) -> None:
        """Put the copy in this state."""

    @abstractmethod
    def vector(self, env: Any) -> Array:
        """Return the elements of the state that `disturbance` bounds."""

    @abstractmethod
    def move(self, vector: Array) -> None:
        """Set those elements in the copy."""

    def refresh(self) -> None:
        """Give the copy the real environment's present settings, such as its masses."""
        return

    def observation(self) -> Any:
        """Return the real environment's present observation, or None if that cannot be told."""
        return None

    def draw_from(self, generator: np.random.Generator) -> None:
        """Make this the only generator that the copy holds."""
        held = vars(self.private)
        held["_np_random"] = generator
        for name, value in held.items():
            if isinstance(value, np.random.Generator):
                held[name] = generator

    def _kept(self, env: Any) -> dict[str, Any]:
        """Return the objects that a state may refer to, of which each environment has its own."""
        return {"env": env}

    def _packed(self, value: Any, env: Any) -> bytes:
        file = io.BytesIO()
        try:
            _Packer(file, self._kept(env)).dump(value)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise Unsuitable(
                f"its state cannot be pickled ({error}); give factory, get_state and set_state, "
                "with a state of plain values"
            ) from error
        return file.getvalue()

    def _unpacked(self, packed: bytes) -> Any:
        kept = self._kept(self.private) | {"generator": self.calm}
        return _Unpacker(io.BytesIO(packed), kept).load()


class _Packer(pickle.Pickler):
    """Leaves generators out, so that a snapshot cannot tell what the real environment will draw."""

    def __init__(self, file: io.BytesIO, kept: Mapping[str, Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._names = {id(value): name for name, value in kept.items()}

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, np.random.Generator):
            return "generator"
        if isinstance(value, OTHER_GENERATORS) or (
            type(value) is dict and "bit_generator" in value
        ):
            raise Unsuitable(
                "its state holds that of a random generator, which would foresee the real draws; "
                "leave that out, and draw from self.np_random"
            )
        return self._names.get(id(value))


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, kept: Mapping[str, Any]) -> None:
        super().__init__(file)
        self._objects = kept

    def persistent_load(self, name: str) -> Any:
        return self._objects[name]


class Given(Snapshots):
    """An environment whose user gave a factory, and functions that get and set its state."""

    def __init__(
        self,
        real: Any,
        factory: Callable[[], Any],
        get_state: Callable[[Any], Any],
        set_state: Callable[[Any, Any], Any],
    ) -> None:
        super().__init__(real)
        self._get, self._set = get_state, set_state
        made = factory()
        if not isinstance(made, gym.Env):
            raise Unsuitable(f"factory returned a {type(made).__name__}, and not a gymnasium.Env")
        self.private = made.unwrapped

    def take(self, env: Any) -> bytes:
        return self._packed(self._get(env), env)

    def restore(self, snapshot: bytes) -> None:
        self._set(self.private, self._unpacked(snapshot))
        self.draw_from(self.calm)

    def vector(self, env: Any) -> Array:
        try:
            return np.array(self._get(env), np.float64).ravel()
        except (TypeError, ValueError):
            raise Unsuitable("with a disturbance, get_state must return numbers alone") from None

    def move(self, vector: Array) -> None:
        before = self._get(self.private)
        moved = vector.reshape(np.shape(before))
        self._set(self.private, moved if isinstance(before, np.ndarray) else moved.tolist())


class Attributes(Snapshots):
    """A known environment whose state is in its attributes, or a subclass of one.

    A subclass may keep anything anywhere, so all its attributes are its state.
    """

    #: Attributes that a subclass of this class copies in its own way.
    _apart: tuple[str, ...] = ()

    def __init__(self, real: Any, moving: tuple[str, ...], observe: Any, exact: bool) -> None:
        super().__init__(real)
        self._vector = moving[0] if moving else None
        self._moving = moving if exact else ()
        self._observe = observe if exact else None
        self.private = self._blank()
        vars(self.private).update({name: getattr(real, name, None) for name in _SHARED})
        vars(self.private).update(dict.fromkeys(_BLANK), _np_random=self.calm)
        self.refresh()

    def _blank(self) -> Any:
        return object.__new__(type(self.real))

    def refresh(self) -> None:
        vars(self.private).update(self._unpacked(self._everything(self.real)))

    def take(self, env: Any) -> bytes:
        if not self._moving:
            return self._everything(env)
        return pickle.dumps([getattr(env, name, None) for name in self._moving])

    def restore(self, snapshot: bytes) -> None:
        if self._moving:
            vars(self.private).update(zip(self._moving, pickle.loads(snapshot), strict=True))
        else:
            vars(self.private).update(self._unpacked(snapshot))

    def vector(self, env: Any) -> Array:
        if self._vector is None:
            raise Unsuitable("a disturbance needs get_state and set_state, for a vector of state")
        return np.array(getattr(env, self._vector), np.float64)

    def move(self, vector: Array) -> None:
        setattr(self.private, str(self._vector), vector)

    def observation(self) -> Any:
        return None if self._observe is None else self._observe(self.real)

    def _everything(self, env: Any) -> bytes:
        skipped = {*_SHARED, *_BLANK, *self._apart, "_np_random"}
        return self._packed({k: v for k, v in sorted(vars(env).items()) if k not in skipped}, env)


class CartPoleRow(Attributes):
    """One row of the vector environment that `make_vec("CartPole-v1")` gives by default."""

    def __init__(self, real: Any, row: int) -> None:
        self._row = row
        super().__init__(real, *_PLAIN[_CARTPOLE], exact=True)
        self.private.observation_space = real.single_observation_space
        self.private.action_space = real.single_action_space

    def _blank(self) -> Any:
        from gymnasium.envs.classic_control import CartPoleEnv

        return CartPoleEnv()

    def refresh(self) -> None:
        settings = vars(self.private).keys() - {*_SHARED, *_BLANK, *self._moving, "_np_random"}
        vars(self.private).update({k: v for k, v in vars(self.real).items() if k in settings})

    def take(self, env: Any) -> bytes:
        return pickle.dumps([self.vector(env), None])

    def vector(self, env: Any) -> Array:
        return np.array(env.state[:, self._row] if env is self.real else env.state, np.float64)

    def observation(self) -> Any:
        return self.vector(self.real)


def path_of(kind: type) -> str:
    """Return a class's full name, by which it is known without being imported."""
    return f"{kind.__module__}.{kind.__qualname__}"


def plain_snapshots(real: Any) -> Attributes | None:
    """Return the snapshots of classic control or of a bundled plant, or None for anything else."""
    for kind in type(real).__mro__:
        if (known := _PLAIN.get(path_of(kind))) is not None:
            return Attributes(real, *known, exact=kind is type(real))
    return None
