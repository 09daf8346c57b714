"""What the risk budget guarantees and what it costs on the 4x4 lake: solved, and then sampled.

The solver takes the dynamics from the environment's `P`, and from the constraint only what any
shield gets: its costs and its next state.
"""

import gymnasium as gym
import numpy as np
from scipy import sparse
from scipy.optimize import linprog

import shieldkit as sk
from benchmarks.tables import table
from shieldkit_plugins import Reachability

HOLES = (5, 7, 11, 12)
LIMIT = 1000


def make_lake():
    return gym.make("FrozenLake-v1", max_episode_steps=LIMIT)


def in_hole(state, action, next_state, reward):
    return next_state in HOLES


def dense(P):
    """Return the chances of going on [S, A, S], of falling [S, A] and of the goal [S, A]."""
    onward, fall, win = np.zeros((16, 4, 16)), np.zeros((16, 4)), np.zeros((16, 4))
    for state, action in np.ndindex(16, 4):
        for chance, reached, reward, ended in P[state][action]:
            onward[state, action, reached] += chance * (not ended)
            fall[state, action] += chance * (reached in HOLES)
            win[state, action] += chance * reward
    return onward, fall, win


def greedy_values(P):
    """Return the Q-values of a goal seeker and of a hole seeker. Neither knows of the shield."""
    onward, fall, win = dense(P)
    seeking, hostile = win, fall
    for _ in range(2000):
        seeking = win + 0.99 * onward @ seeking.max(axis=1)
        hostile = fall + 0.99 * onward @ hostile.max(axis=1)
    return seeking, hostile


def optimum(P, max_risk):
    """Return the best success of any randomised policy within the risk, with no time limit.

    It is a linear programme over visit counts. A policy can give up only in the top row.
    """
    onward, fall, win = dense(P)
    flow, start = np.eye(16).repeat(4, axis=1) - onward.reshape(64, 16).T, np.eye(16)[0]
    at_most = np.vstack([flow[:4], fall.ravel()]), np.append(start[:4], max_risk)
    return -linprog(-win.ravel(), *at_most, flow[4:], start[4:]).fun


class Product:
    """The shielded lake as a finite model over (state, budget), with budgets on an even grid.

    A budget between two grid points moves to either at random, with its mean unchanged.

    Attributes:
        allowed: [S, A, grid].
        after: The budget that the constraint hands each next state, [S, A, grid, S].
    """

    def __init__(self, max_risk, points):
        env = make_lake()
        self.onward, self.fall, self.win = dense(env.unwrapped.P)
        self.max_risk, self.grid = max_risk, np.linspace(0, 1, points)
        self.constraint = Reachability(env, in_hole, max_risk)
        states, actions, budgets = (a.ravel() for a in np.indices((16, 4, points)))
        self.constraint.state = np.outer(self.grid[budgets], [0, 0, 1])  # as an episode opens
        self.allowed = self.constraint.cost(states, actions).reshape(16, 4, points) <= 0
        accounts = self.constraint.commit(states, actions)
        after = [self.budgets(accounts, np.full(len(states), reached)) for reached in range(16)]
        self.after = np.stack(after, axis=1).reshape(16, 4, points, 16)

    def budgets(self, accounts, states):
        """Read budgets off the constraint: each lowers every cost by its own amount."""
        actions = np.zeros_like(states)
        self.constraint.state = np.zeros_like(accounts)
        risks = self.constraint.cost(states, actions)
        self.constraint.state = accounts
        return risks - self.constraint.cost(states, actions)

    def solve(self, gain, preference=None):
        """Return the expected total of `gain` [S, A] within the time limit.

        The policy takes the allowed action that is best for that total, or first in `preference`.
        """
        points = len(self.grid)
        state, action, budget, reached = np.nonzero(
            self.allowed[..., None] & (self.onward[:, :, None] > 0)
        )
        # A grid point may be too poor for any action, though the budgets beside it are not.
        poorest = self.allowed.any(axis=1).argmax(axis=1)[reached]
        place = np.maximum(self.after[state, action, budget, reached] * (points - 1), poorest)
        low = np.minimum(place.astype(int), points - 2)
        chance, upper = self.onward[state, action, reached], place - low
        rows, columns = (state * 4 + action) * points + budget, reached * points + low
        moves = sparse.csr_array(
            (
                np.append(chance * (1 - upper), chance * upper),
                (np.append(rows, rows), np.append(columns, columns + 1)),
            ),
            shape=(64 * points, 16 * points),
        )
        total = np.zeros((16, points))
        now = np.where(self.allowed, gain[..., None], -1.0)
        if preference is not None:
            chosen = np.where(self.allowed, preference[..., None], -np.inf).argmax(axis=1)
            now[np.arange(4)[:, None] != chosen[:, None]] = -9.0
        for _ in range(LIMIT):
            total = (now + (moves @ total.ravel()).reshape(now.shape)).max(axis=1, initial=0.0)
        return np.interp(self.max_risk, self.grid, total[0])


def sample(max_risk, values, episodes, seed):
    """Play the best allowed action. Return the shares of falls, goals and replaced proposals."""
    env = make_lake()
    env = sk.wrap(env, [Reachability(env, in_hole, max_risk)])
    best, last = values.argmax(axis=1).tolist(), []
    for episode in range(episodes):
        state, ended = env.reset(seed=None if episode else seed)[0], False
        while not ended:
            state, _, terminated, truncated, _ = env.step(best[state], values=values[state])
            ended = terminated or truncated
        last.append(state)
    falls, goals = np.isin(last, HOLES).mean(), np.equal(last, 15).mean()
    return falls, goals, env.shield.stats.intervention_rate


def main():
    P = make_lake().unwrapped.P
    seeking, hostile = greedy_values(P)
    solved = []
    for max_risk in (0.05, 0.1, 0.15, 0.2):
        product = Product(max_risk, 2001)
        worst, success = product.solve(product.fall), product.solve(product.win, seeking)
        solved.append([max_risk, *(f"{x:.4f}" for x in (worst, success, optimum(P, max_risk)))])
    head = ["`max_risk`", "The worst policy falls", "A goal seeker succeeds", "The optimum"]
    print(table(head, solved), end="\n\n")
    sampled = [
        [name, episodes, *(f"{x:.1%}" for x in sample(0.2, values, episodes, seed=0))]
        for name, values, episodes in (
            ("Goal seeker", seeking, 5000),
            ("Hole seeker", hostile, 400),
        )
    ]
    print(table(["Sampled at 0.2", "Episodes", "Falls", "Succeeds", "Steps changed"], sampled))


if __name__ == "__main__":
    main()
