"""Watching a wrapper's own code: `step` must pass on what it is given, and `reset` take no step."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial, singledispatch
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box
from numpy import ndarray

from shieldkit.errors import UnsafeSetup
from shieldkit.layers import ACTION_TRANSLATORS, OBSERVATION_TRANSLATORS, wrapped_by
from shieldkit.spaces import tensors, trees

#: Modules whose `step` methods only check, count, or call a translating function.
TRUSTED = (
    "gymnasium.core",
    "gymnasium.vector.vector_env",
    "gymnasium.wrappers.common",
    "gymnasium.wrappers.vector.common",
    "pettingzoo.utils.wrappers.base_parallel",
    "stable_baselines3.common.monitor",
    "stable_baselines3.common.vec_env.base_vec_env",
    "stable_baselines3.common.vec_env.vec_monitor",
    "shieldkit.",
    "shieldkit_adapters.",
)
UNJUDGED = "takes steps that no shield has judged"
_Check = Callable[[Any], None] | None
#: An object, its method's name, and what checks the method's first argument and its result.
Hook = tuple[Any, str, _Check, _Check]


@singledispatch
def step_methods(layer: Any) -> tuple[str, ...]:
    """Return a wrapper's methods that take an action and give the results, which may be one."""
    return ("step",) if isinstance(layer, gym.Wrapper | gym.vector.VectorWrapper) else ()


def refusal(kind: type, offence: str) -> UnsafeSetup:
    name = kind.__name__
    return UnsafeSetup(
        f"the wrapper {name} {offence}, so the shield cannot vouch for what the plant does. Move "
        f"it outside the shield (put the shield inside it), or say that your constraints allow for "
        f"it with allow_wrappers=[{name!r}]"
    )


class StepWatch:
    """Compares what enters and leaves one wrapper. Values count only where it keeps the space."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._inner = layer, wrapped_by(layer)
        self._keeps_actions = self._keeps("action_space", ACTION_TRANSLATORS)
        self._keeps_observations = self._keeps("observation_space", OBSERVATION_TRANSLATORS)
        self._may_clip = _hides_bounds(layer)
        self._action = self._observation = None
        self._sent = self._stepped = False
        self.hooks: list[Hook] = []
        names = step_methods(layer)
        for target, before, after in (
            (layer, self._enter, self._leave),
            (self._inner, self._enter_inner, self._leave_inner),
        ):
            self.hooks += [
                (
                    target,
                    name,
                    before if name == names[0] else None,
                    after if name == names[-1] else None,
                )
                for name in names
            ]

    @staticmethod
    def is_needed(layer: Any) -> bool:
        methods = (getattr(layer, name) for name in step_methods(layer))
        trusted = all(str(method.__module__).startswith(TRUSTED) for method in methods)
        return not trusted or _hides_bounds(layer)

    def _keeps(self, name: str, translators: tuple[type, ...]) -> bool:
        ours, theirs = getattr(self._layer, name), getattr(self._inner, name)
        if callable(ours):  # a space for each agent
            ours = {agent: ours(agent) for agent in self._layer.possible_agents}
            theirs = {agent: theirs(agent) for agent in self._inner.possible_agents}
        return ours == theirs and not isinstance(self._layer, translators)

    def _enter(self, action: Any) -> None:
        self._action = snapshot(action)
        self._sent = self._stepped = False

    def _enter_inner(self, action: Any) -> None:
        # Raising here keeps the unverified action from the plant.
        if self._sent:
            raise refusal(type(self._layer), "repeats actions")
        if self._keeps_actions and not same(action, self._action):
            raise refusal(type(self._layer), "changes or delays actions")
        if self._may_clip and not same(action, self._action):
            bounds = self._inner.action_space
            if same(action, np.clip(tensors.moved(self._action, None), bounds.low, bounds.high)):
                raise refusal(type(self._layer), "clips actions to bounds that its space hides")
            self._may_clip = False  # it translates, as tanh does
        self._sent = True

    def _leave_inner(self, results: Any) -> None:
        self._stepped = True
        self._observation = snapshot(results[0]) if self._keeps_observations else None

    def _leave(self, results: Any) -> None:
        if not self._stepped:
            raise refusal(type(self._layer), "skips actions")
        if self._keeps_observations and not same(results[0], self._observation):
            raise refusal(type(self._layer), "changes or delays observations")


def reset_hooks(layer: Any) -> list[Hook]:
    """Return what keeps a wrapper with a `reset` of its own from taking a step in it."""
    names = step_methods(layer)
    if not names or str(layer.reset.__module__).startswith(TRUSTED):
        return []
    return [(wrapped_by(layer), names[0], partial(_refuse_step, type(layer)), None)]


def _refuse_step(kind: type, action: Any) -> None:
    raise refusal(kind, UNJUDGED)


def _hides_bounds(layer: Any) -> bool:
    """Return whether a wrapper lifts a bound off a `Box`. No sample of it need reach that bound."""
    if not isinstance(layer, gym.Wrapper | gym.vector.VectorWrapper):
        return False
    ours, theirs = layer.action_space, layer.env.action_space
    if not (isinstance(ours, Box) and isinstance(theirs, Box) and ours.shape == theirs.shape):
        return False
    return bool((np.isinf([ours.low, ours.high]) & np.isfinite([theirs.low, theirs.high])).any())


def watched(hooks: list[Hook], env: Any, call: str, *arguments: Any, **named: Any) -> Any:
    """Call a method of `env`. The hooks stay only so long, and leave the user's objects as is."""
    replaced: list[tuple[dict[str, Any], str, Any]] = []
    try:
        for target, name, before, after in hooks:
            own: Any = vars(target)
            replaced.append((own, name, own.get(name)))
            own[name] = partial(_hooked, getattr(target, name), before, after)
        return getattr(env, call)(*arguments, **named)
    finally:
        for own, name, method in reversed(replaced):
            if method is None:
                own.pop(name, None)
            else:
                own[name] = method


def _hooked(method: Any, before: _Check, after: _Check, /, *arguments: Any, **named: Any) -> Any:
    if before is not None:
        before(arguments[0] if arguments else next(iter(named.values())))
    results = method(*arguments, **named)
    if after is not None:
        after(results)
    return results


def snapshot(value: Any) -> Any:
    """Return a value that stays as it is, whatever a wrapper does to the original."""
    return value if isinstance(value, np.generic) else trees.copy(value)


def same(first: Any, second: Any) -> bool:
    """Return whether two values hold the same numbers, in whatever kind of array or precision."""
    if first is second or (type(first) is type(second) is ndarray and _same_bytes(first, second)):
        return True
    if isinstance(first, Mapping) and isinstance(second, Mapping):  # agents may come and go
        return all(same(first[key], second[key]) for key in first.keys() & second.keys())
    if isinstance(first, tuple | list) and isinstance(second, tuple | list):
        return len(first) == len(second) and all(map(same, first, second))
    first, second = (np.ravel(tensors.moved(value, None)) for value in (first, second))
    if first.dtype.kind not in "fiub" or second.dtype.kind not in "fiub":
        return first.dtype.hasobject or np.array_equal(first, second)  # objects cannot be told
    if first.dtype.kind == second.dtype.kind == "f" and first.dtype != second.dtype:
        narrow = min(first.dtype, second.dtype)
        first, second = first.astype(narrow), second.astype(narrow)
    return _same_bytes(first, second) or np.array_equal(first, second, equal_nan=True)


def _same_bytes(first: trees.Array, second: trees.Array) -> bool:
    return first.dtype == second.dtype and first.tobytes() == second.tobytes()
