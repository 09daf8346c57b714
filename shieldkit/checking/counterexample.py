"""An episode that went wrong, as a seed and a list of proposals."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shieldkit.audit.encoding import plain, restored_action
from shieldkit.checking.episodes import KINDS, Episode, play, shielded
from shieldkit.errors import ConfigError
from shieldkit.files import atomic_write, read_text, reading, shallow
from shieldkit.spaces import BoxActions
from shieldkit.wrappers import ShieldWrapper

FORMAT = 1
#: The largest counterexample file that is read.
MAX_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Counterexample:
    """Proposing these actions after `reset(seed=seed)` ends in trouble of this kind.

    Attributes:
        kind: The kind of finding.
        policy: The name of the policy that met it.
        seed: For `reset`.
        proposals: The actions that were proposed, in order.
        env: The id of the environment that it was found in, if that had one.
    """

    kind: str
    policy: str
    seed: int
    proposals: list[Any] = field(repr=False)
    env: str | None = None

    def replay(self, env: Any, constraints: Any, **options: Any) -> Episode:
        """Make the same proposals under a shield, given as for `check`. See `Episode.troubles`."""
        with shielded(env, constraints, options) as wrapped:
            return self.replay_in(wrapped)

    def replay_in(self, env: ShieldWrapper) -> Episode:
        """As `replay`, in an environment that is shielded already."""
        here = env.env.spec and env.env.spec.id
        if self.env and here and self.env != here:
            raise ConfigError(f"the counterexample is from {self.env}, not from {here}")
        if self.kind == "violation" and env.violation is None:
            raise ConfigError("replaying a violation needs the `violation` function that found it")
        space = env.action_space
        try:
            # The shield itself says what is wrong with a choice, so that is left as it is.
            amounts = isinstance(env.shield.actions, BoxActions)
            queue = iter([restored_action(p, space) if amounts else p for p in self.proposals])
        except (LookupError, TypeError, ValueError) as error:
            raise ConfigError(f"the counterexample's actions are not in {space}: {error}") from None
        return play(env, lambda observation: next(queue), self.seed, len(self.proposals))

    def recurs_in(self, episode: Episode) -> bool:
        return any(trouble.kind == self.kind for trouble in episode.troubles)

    def as_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, **plain(vars(self))}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON."""
        with atomic_write(path) as file:
            file.write(json.dumps(self.as_dict()).encode() + b"\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Counterexample:
        """Read a file that `save` or `shieldkit check --save` wrote."""
        with reading(path, fault="is not a counterexample"):
            return cls._parsed(shallow(json.loads(read_text(path, MAX_BYTES))))

    @classmethod
    def _parsed(cls, data: Any) -> Counterexample:
        if not isinstance(data, dict) or "format" not in data:
            raise ValueError("it has no 'format'; `shieldkit check --save FILE` writes one")
        if data["format"] != FORMAT:
            raise ValueError(f"format {data['format']!r} is unknown; this shieldkit reads {FORMAT}")
        valid = {
            "kind": data.get("kind") in KINDS,
            "policy": isinstance(data.get("policy"), str),
            "seed": type(data.get("seed")) is int and data["seed"] >= 0,
            "proposals": isinstance(data.get("proposals"), list)
            and _are_numbers(data["proposals"]),
            "env": isinstance(data.get("env"), str | None),
        }
        for key in valid:
            if not valid[key]:
                raise ValueError(f"its {key!r} is missing or not valid")
        return cls(**{key: data.get(key) for key in valid})  # type: ignore[arg-type]


def _are_numbers(proposals: list[Any]) -> bool:
    try:
        return bool([_size(proposal) for proposal in proposals])
    except (TypeError, ValueError, OverflowError):
        return False


def _size(action: Any) -> int:
    """Return how many numbers an action has, or raise if it holds anything else."""
    if isinstance(action, list | dict):
        return sum(map(_size, action.values() if isinstance(action, dict) else action))
    return np.array(action, np.float64).size
