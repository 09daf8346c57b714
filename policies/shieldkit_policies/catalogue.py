"""Which learners there are, and opening a saved agent of any kind."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from shieldkit import InvalidInput
from shieldkit.config.hookspecs import resolved

if TYPE_CHECKING:
    from shieldkit_policies.learner import Learner

#: Each learner by its name, which is also the kind of its files and its name in `shieldkit train`.
LEARNERS = {
    "safe-q": "shieldkit_policies.tabular.q_learning:SafeQLearning",
    "q": "shieldkit_policies.tabular.q_learning:QLearning",
    "sarsa": "shieldkit_policies.tabular.sarsa:Sarsa",
    "dqn": "shieldkit_policies.deep.dqn:DQN",
    "continuous-q": "shieldkit_policies.deep.continuous:ContinuousQLearning",
    "dvae": "shieldkit_policies.dreaming.agent:DreamingDQN",
}


def load_agent(path: str | os.PathLike[str], env: Any = None, device: Any = "auto") -> Learner[Any]:
    """Load a saved agent of any kind. With `env`, it can go on learning."""
    from shieldkit.model_files import model_kind

    kind = model_kind(path)
    if kind not in LEARNERS:
        raise InvalidInput(f"{path} holds a {kind!r} model, which is not an agent")
    agent: Learner[Any] = resolved(LEARNERS[kind]).load(path, env, device)
    return agent
