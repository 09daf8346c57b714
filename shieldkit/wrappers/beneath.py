"""What lies between a shield and the plant, and whether the shield can vouch through it.

A layer must take one step for each step that it is given, and may only translate: observations by
a fixed function or by adding to them, and actions by a fixed function that is one-to-one.
Well-known offenders are refused by name, a translating function is tried on samples, and any other
`step` or `reset` is watched as it runs.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Collection, Iterator
from functools import cache
from itertools import chain, takewhile
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from shieldkit.errors import ConfigError, UnsafeSetup, suggest
from shieldkit.layers import (
    ACTION_TRANSLATORS,
    OBSERVATION_TRANSLATORS,
    bare,
    layers,
    single_spaces,
    stacks,
    worker_call,
    wrapped_by,
)
from shieldkit.spaces import trees
from shieldkit.wrappers.step_watch import (
    TRUSTED,
    UNJUDGED,
    Hook,
    StepWatch,
    refusal,
    reset_hooks,
    same,
    snapshot,
)
from shieldkit.wrappers.views import as_vector

_TRANSLATORS = ACTION_TRANSLATORS + OBSERVATION_TRANSLATORS

#: Wrappers of Gymnasium, Stable-Baselines3 and PettingZoo, by what they do.
_OFFENDERS = {
    name: offence
    for offence, names in {
        "changes actions": "StickyAction StickyActionEnv PadActionSpace",
        "repeats actions": "RepeatAction MaxAndSkipObservation MaxAndSkipEnv FrameSkip "
        "AtariPreprocessing AtariWrapper",
        UNJUDGED: "NoopResetEnv FireResetEnv EpisodicLifeEnv",
        "delays observations": "DelayObservation MaxObservation",
        "changes observations": "NormalizeObservation VecNormalize",
        "hides the start of each episode": "Autoreset MultiEpisodeEnv MultiEpisodeParallelEnv",
    }.items()
    for name in names.split()
}
#: Gymnasium's translators that need no trial.
_FIXED = """
    RescaleAction DiscretizeAction ClipAction FilterObservation FlattenObservation DtypeObservation
    GrayscaleObservation ResizeObservation ReshapeObservation RescaleObservation
    AddRenderObservation DiscretizeObservation TimeAwareObservation
""".split()  # noqa: SIM905


class _Layer(NamedTuple):
    kind: type
    instance: Any  #: None if it is in a worker process

    def is_a(self, name: str) -> bool:
        return any(_plain_name(kind) == name for kind in self.kind.__mro__)

    def is_named(self, allowed: Collection[str]) -> bool:
        return self.kind.__name__ in allowed or _plain_name(self.kind) in allowed


class _Stranger:
    """Stands for a wrapper in a worker of which nothing but the name is known."""


@cache
def _plain_name(kind: type) -> str:
    """Return a class's name without PettingZoo's `ParallelV1` and the like."""
    return re.sub(r"(Parallel)?V\d+$", "", kind.__name__)


class Beneath:
    """Inspects an environment's layers, and raises `UnsafeSetup` unless a shield can trust them.

    Attributes:
        action_space: The actions that reach the plant unclipped.
        step_hooks, reset_hooks: What watches the layers that have code of their own there.
        translates_for_shield: Whether actions are translated on their way to an inner shield.
    """

    def __init__(self, env: Any, allowed: Collection[str]) -> None:
        found = _stacks(env)
        _require_known(allowed, found)
        self.action_space = _unclipped(single_spaces(env)[1], found, allowed)
        self.translates_for_shield = any(map(_translates_for_shield, found))
        self.step_hooks: list[Hook] = []
        self.reset_hooks: list[Hook] = []
        self._untried: list[_Layer] = []
        for layer in {(one.kind, id(one.instance)): one for one in chain(*found)}.values():
            if layer.is_named(allowed):
                continue
            _require_no_offender(layer)
            if layer.kind.__module__.startswith("gymnasium.") and layer.kind.__name__ in _FIXED:
                continue
            if issubclass(layer.kind, _TRANSLATORS) and _try_translator(layer):
                self._untried.append(layer)
            if StepWatch.is_needed(layer.instance):
                self.step_hooks += StepWatch(layer.instance).hooks
            self.reset_hooks += reset_hooks(layer.instance)
        for layer in chain(*map(_above_any_shield, found)):  # an inner shield watches the rest
            if layer.instance is not None or layer.is_named(allowed):
                continue
            if issubclass(layer.kind, _Stranger):
                raise refusal(layer.kind, "is of a class that only a worker imports")
            module = getattr(layer.kind, "step", gym.Env.step).__module__
            if not module.startswith(("gymnasium.", *TRUSTED)):
                raise refusal(layer.kind, "has a `step` that cannot be watched in a worker")

    def finish_trials(self) -> None:
        """After a reset, try the translators that could not work before one."""
        for layer in self._untried:
            if error := _try_translator(layer):
                offence = f"could not be tried on samples ({error!r})"
                raise refusal(layer.kind, offence) from error
        self._untried = []


def _stacks(env: Any) -> list[list[_Layer]]:
    """Return the layers above each plant. Of those in a worker, only the names can be had."""
    found = [[_Layer(type(layer), layer) for layer in stack] for stack in stacks(env)]
    if (call := worker_call(bare(env))) is None:
        return found
    return [found[0] + list(_remote_layers(text)) for text in dict.fromkeys(call("__str__"))]


def _remote_layers(text: str) -> Iterator[_Layer]:
    """Read `<Wrapper<Plant<its-id>>>` or `<Wrapper<Plant instance>>`."""
    kinds = {kind.__name__: kind for kind in _subclasses(gym.Wrapper)}
    names = re.findall(r"<(\w+)", text)
    wrappers = len(names) - (2 if re.search(r"<[\w:/.-]+>+$", text) else 1)
    for at, name in enumerate(names):
        kind = kinds.get(name)
        if kind is None and at < wrappers:  # some of Gymnasium's own load only when asked for
            kind = getattr(gym.wrappers, name, None) or type(name, (_Stranger,), {})
        yield _Layer(kind or type(name, (), {}), None)


def _subclasses(kind: type) -> Iterator[type]:
    child: type
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)


def _require_known(allowed: Collection[str], found: list[list[_Layer]]) -> None:
    """A name need not be among the layers, since one config may serve several environments."""
    if not allowed:
        return
    likely = {*_OFFENDERS, "AtariEnv", *(layer.kind.__name__ for layer in chain(*found))}
    loaded = chain(*(_subclasses(kind) for kind in wrapped_by.registry if kind is not object))
    for name in {*allowed} - likely - {kind.__name__ for kind in loaded}:
        raise ConfigError(f"allow_wrappers: no wrapper is named {name!r}; {suggest(name, likely)}")


def _require_no_offender(layer: _Layer) -> None:
    for name in map(_plain_name, layer.kind.__mro__):
        if name in _OFFENDERS:
            raise refusal(layer.kind, _OFFENDERS[name])
    if layer.is_a("AtariEnv") and (
        layer.instance is None or layer.instance.ale.getFloat("repeat_action_probability")
    ):
        raise UnsafeSetup(
            "an Atari game has sticky actions, which override the shield; make it with "
            "repeat_action_probability=0 in this process, or say that your constraints allow for "
            f"it with allow_wrappers=[{layer.kind.__name__!r}]"
        )


def _unclipped(
    space: gym.Space[Any], found: list[list[_Layer]], allowed: Collection[str]
) -> gym.Space[Any]:
    """`ClipAction` accepts any action, but only those inside the bounds beneath it are executed."""
    spaces = []
    for stack in found:
        own, translated = space, False
        for layer in stack:
            if not layer.is_a("ClipAction") or layer.is_named(allowed):
                translated |= issubclass(layer.kind, ACTION_TRANSLATORS)
            elif translated or layer.instance is None:
                raise refusal(layer.kind, "changes actions, at bounds that the shield cannot see")
            else:
                own = single_spaces(as_vector(layer.instance.env))[1]
        spaces.append(own)
    bounds = [[getattr(one, side, 0) for side in ("low", "high")] for one in spaces]
    if not all(same(one, bounds[0]) for one in bounds):
        raise UnsafeSetup("the sub-environments clip at different bounds; give each its own shield")
    return spaces[0]


def _above_any_shield(stack: list[_Layer]) -> list[_Layer]:
    return list(takewhile(lambda layer: not layer.is_a("Shielded"), stack))


def _translates_for_shield(stack: list[_Layer]) -> bool:
    above = _above_any_shield(stack)
    return len(above) < len(stack) and any(issubclass(a.kind, ACTION_TRANSLATORS) for a in above)


def _try_translator(layer: _Layer) -> Exception | None:
    """Raise if a copy of the wrapper misbehaves on samples. Return the error if it cannot run."""
    if layer.instance is None:
        raise refusal(layer.kind, "translates by a function that cannot be tried in a worker")
    acts, inner = issubclass(layer.kind, ACTION_TRANSLATORS), layer.instance.env
    name = "action" if acts else "observation"
    try:
        twin = copy.deepcopy(layer.instance, {id(part): part for part in layers(inner)})
        function = getattr(twin, f"{name}s" if isinstance(twin, gym.vector.VectorEnv) else name)
        space = copy.deepcopy(twin.action_space if acts else inner.observation_space)
        space.seed(0)
        samples = [space.sample() for _ in range(64 if acts else 8)]
        neighbours = list(map(_neighbour, samples, samples[::-1], range(64))) if acts else []
        first, again, nearby = (
            [snapshot(function(snapshot(sample))) for sample in some]
            for some in (samples, samples[::-1], neighbours)
        )
    except Exception as error:
        return error
    extends = not acts and all(map(_holds, first + again, samples + samples[::-1]))
    if not (extends or same(first, again[::-1])):
        raise refusal(layer.kind, f"changes {name}s by chance, or by what came before")
    for sample, neighbour, result, other in zip(samples, neighbours, first, nearby, strict=False):
        if same(result, other) and not same(sample, neighbour):
            raise refusal(layer.kind, "changes different actions into the same one")
    return None


def _holds(result: Any, sample: Any) -> bool:
    """Return whether a result has the sample in it, as a stack of frames or an added clock does."""
    try:
        whole, part = (
            [np.asarray(leaf, np.float32).tobytes() for leaf in trees.leaves(value)]
            for value in trees.moved((result, sample), None)
        )
    except (TypeError, ValueError):  # not numbers
        return False
    return all(any(leaf in other for other in whole) for leaf in part)


def _neighbour(sample: Any, other: Any, index: int) -> Any:
    """Return `sample` with one element of `other`, so that clipping shows on any number of axes."""
    if type(sample) in (dict, tuple) and (count := len(trees.leaves(sample))):
        place = iter(range(count))
        return trees.map_pairs(
            lambda own, new: (
                _neighbour(own, new, index // count) if next(place) == index % count else own
            ),
            sample,
            other,
        )
    if not isinstance(sample, np.ndarray):
        return other
    mixed = sample.copy()
    mixed.flat[index % mixed.size] = other.flat[index % mixed.size]
    return mixed
