"""Controllers and learners that run under a shield. Each is loaded on first use."""

from typing import TYPE_CHECKING

from shieldkit.lazy import lazy_names

if TYPE_CHECKING:
    from shieldkit_policies.catalogue import load_agent as load_agent
    from shieldkit_policies.deep.continuous import ContinuousQLearning as ContinuousQLearning
    from shieldkit_policies.deep.dqn import DQN as DQN
    from shieldkit_policies.dreaming.agent import DreamingDQN as DreamingDQN
    from shieldkit_policies.episodes import Episode as Episode
    from shieldkit_policies.tabular.q_learning import QLearning as QLearning
    from shieldkit_policies.tabular.q_learning import SafeQLearning as SafeQLearning
    from shieldkit_policies.tabular.sarsa import Sarsa as Sarsa
    from shieldkit_policies.warehouse_expert.expert import WarehouseExpert as WarehouseExpert
else:
    _HOMES = {
        "ContinuousQLearning": "deep.continuous",
        "DQN": "deep.dqn",
        "DreamingDQN": "dreaming.agent",
        "Episode": "episodes",
        "QLearning": "tabular.q_learning",
        "SafeQLearning": "tabular.q_learning",
        "Sarsa": "tabular.sarsa",
        "WarehouseExpert": "warehouse_expert.expert",
        "load_agent": "catalogue",
    }
    __all__ = list(_HOMES)
    __getattr__, __dir__ = lazy_names(__name__, _HOMES)
