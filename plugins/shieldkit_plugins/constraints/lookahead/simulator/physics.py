"""Snapshots of MuJoCo environments, from which a step is the same to the last bit."""

from __future__ import annotations

import copy
from typing import Any

import mujoco
import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.simulator.snapshots import Attributes

# All that the next step depends on, the solver's warm start included.
_STATE = mujoco.mjtState.mjSTATE_INTEGRATION
# Ant and Humanoid measure speed from where the bodies were before the step. MuJoCo leaves those
# places as they were one integration earlier, so they cannot be worked out from the state.
_READ_BEFORE_A_STEP = "xpos", "xipos"
_A_SUBCLASS_MAY_READ = """
    xquat xmat geom_xpos geom_xmat site_xpos site_xmat subtree_com cvel cfrc_ext qacc sensordata
    ten_length actuator_force
""".split()  # noqa: SIM905


class Physics(Attributes):
    """Gymnasium's own classes keep all their state in `data`, and never write to `model`.

    So their copy shares the model. That of any other class has its own, and its attributes are
    part of each snapshot.
    """

    _apart = "model", "data"

    def __init__(self, real: Any) -> None:
        self._exact = type(real).__module__.startswith("gymnasium.envs.mujoco.")
        self._derived = [*_READ_BEFORE_A_STEP, *([] if self._exact else _A_SUBCLASS_MAY_READ)]
        self._source: Any = None
        super().__init__(real, (), lambda env: env._get_obs(), self._exact)

    def refresh(self) -> None:
        real, private = self.real, self.private
        private.model = real.model if self._exact else copy.copy(real.model)
        if self._source is not real.model:
            self._source, private.data = real.model, mujoco.MjData(private.model)
            self._size = mujoco.mj_stateSize(real.model, _STATE)
            self._views = self._arrays(private.data)
            ends = np.cumsum([self._size, *(view.size for view in self._views)]).tolist()
            self._places, self._length = list(map(slice, ends, ends[1:])), ends[-1]
        super().refresh()

    def take(self, env: Any) -> bytes:
        state = np.empty(self._length)
        mujoco.mj_getState(env.model, env.data, state[: self._size], _STATE)
        views = self._views if env is self.private else self._arrays(env.data)
        for place, view in zip(self._places, views, strict=True):
            state[place] = view
        return state.tobytes() if self._exact else state.tobytes() + super().take(env)

    def restore(self, snapshot: bytes) -> None:
        state = np.frombuffer(snapshot, count=self._length)
        mujoco.mj_setState(self.private.model, self.private.data, state[: self._size], _STATE)
        for place, view in zip(self._places, self._views, strict=True):
            view[:] = state[place]
        if not self._exact:
            super().restore(snapshot[state.nbytes :])

    def vector(self, env: Any) -> Array:
        return np.concatenate([env.data.qpos, env.data.qvel])

    def move(self, vector: Array) -> None:
        data = self.private.data
        data.qpos[:], data.qvel[:] = np.split(vector, [len(data.qpos)])

    def _kept(self, env: Any) -> dict[str, Any]:
        return {"env": env, "model": env.model, "data": env.data}

    def _arrays(self, data: Any) -> list[Array]:
        return [getattr(data, name).reshape(-1) for name in self._derived]
