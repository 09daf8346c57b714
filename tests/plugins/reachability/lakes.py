"""Small worlds, and oracles that share no code with the constraint."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Discrete

import shieldkit as sk


def lake(**options):
    """Return a slippery lake and the predicate of falling into one of its holes."""
    env = gym.make("FrozenLake-v1", max_episode_steps=1000, **options)
    holes = set(np.flatnonzero(env.unwrapped.desc == b"H").tolist())
    return env, lambda state, action, after, reward: after in holes


def fell(state, action, after, reward):
    return reward <= -100


def shield_for(constraint, *others, **options):
    table = constraint.table
    return sk.Shield(table.states, table.actions, [constraint, *others], **options)


def oracle_mask(P, unsafe, allowed=lambda state, action: True):
    """Strike out actions, sweep after sweep, until none is left to strike."""
    kept = {(state, action) for state in P for action in P[state] if allowed(state, action)}
    while True:
        alive = {state for state, _ in kept}
        doomed = {
            (state, action)
            for state, action in kept
            for chance, after, reward, ended in P[state][action]
            if chance > 0
            and (unsafe(state, action, after, reward) or not (ended or after in alive))
        }
        if not doomed:
            return np.array([[(state, action) in kept for action in P[state]] for state in P])
        kept -= doomed


def random_world(seed, states=6, actions=3, forward=False):
    """Return a `P` with harmful, ending and repeated outcomes. A `forward` one has no cycle."""
    rng = np.random.default_rng(seed)
    P = {state: {} for state in range(states)}
    for state, action in np.ndindex(states, actions):
        P[state][action] = []
        for chance in rng.dirichlet(np.ones(rng.integers(1, 4))):
            last = forward and state == states - 1
            after = min(state + rng.integers(1, 3), states - 1) if forward else rng.integers(states)
            reward = -100.0 if rng.random() < 0.2 else float(rng.integers(3))
            P[state][action].append((chance, int(after), reward, last or rng.random() < 0.15))
    P[0][0] = [(0.5, 1, -100.0, False), (0.5, 1, 5.0, False)]
    return P


class TableEnv(gym.Env):
    """Runs a `P` from state 0."""

    def __init__(self, P):
        self.P = P
        self.observation_space, self.action_space = Discrete(len(P)), Discrete(len(P[0]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        outcomes = self.P[self.state][action]
        pick = self.np_random.choice(len(outcomes), p=[outcome[0] for outcome in outcomes])
        _, self.state, reward, ended = outcomes[pick]
        return self.state, reward, ended, False, {}
