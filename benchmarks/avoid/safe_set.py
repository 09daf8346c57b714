"""How much of CartPole's recoverable set Avoid allows, and how long it takes beside a grid solver.

    python -m benchmarks.avoid.safe_set

The oracle is value iteration on a grid of 31 points an axis. It calls some states safe that are
not, so a state counts as recoverable if playing by its values stays safe. The peer needs
`make peers`.
"""

import time

import gymnasium as gym
import numba
import numpy as np

import shieldkit as sk
from benchmarks.tables import table
from examples import cartpole
from shieldkit_plugins import Avoid

BOX = np.array([2.4, 3.0, np.radians(12), 3.0])  # the states that are asked about
REACH = BOX * [1.1, 1.3, 1.2, 1.2]  # of the grids


@numba.njit
def interpolated(values, states, reach):
    found, last = np.zeros(len(states)), len(values) - 1
    low, share = np.empty(4, np.int64), np.empty(4)
    for row in range(len(states)):
        for axis in range(4):
            at = min(max((states[row, axis] / reach[axis] + 1) / 2 * last, 0.0), last - 1e-9)
            low[axis], share[axis] = int(at), at - int(at)
        for corner in range(16):
            a, b, c, d = corner & 1, corner >> 1 & 1, corner >> 2 & 1, corner >> 3
            weight = abs(1 - a - share[0]) * abs(1 - b - share[1])
            weight *= abs(1 - c - share[2]) * abs(1 - d - share[3])
            found[row] += weight * values[low[0] + a, low[1] + b, low[2] + c, low[3] + d]
    return found


def grid_values(points=31, steps=150):
    """Return the worst scaled cost that the best play meets in the next 3 seconds."""
    axes = [np.linspace(-reach, reach, points) for reach in REACH]
    states = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, 4)
    costs = (cartpole.cost(states) / cartpole.LIMITS).max(axis=1)
    following = [cartpole.step(states, np.full(len(states), push)) for push in (0, 1)]
    values = costs.reshape([points] * 4)
    for _ in range(steps):
        best = np.minimum(*(interpolated(values, each, REACH) for each in following))
        values = np.maximum(costs, best).reshape(values.shape)
    return values


def recovered(values, states, steps=400):
    """Return the states from which playing by the grid's values really stays safe."""
    safe = np.ones(len(states), bool)
    for _ in range(steps):
        left, right = (cartpole.step(states, np.full(len(states), push)) for push in (0, 1))
        better = interpolated(values, left, REACH) <= interpolated(values, right, REACH)
        states = np.where(better[:, None], left, right)
        safe &= (cartpole.cost(states) <= 0).all(axis=1)
        states[~safe] = 0.0
    return safe


def peer_seconds():
    """Solve the same problem with hj_reachability, at the settings with which it does not fail."""
    import hj_reachability as hj
    import jax.numpy as jnp

    class Pole(hj.ControlAndDisturbanceAffineDynamics):
        def rates(self, state, force):
            sin, cos = jnp.sin(state[2]), jnp.cos(state[2])
            push = (force + 0.05 * state[3] ** 2 * sin) / 1.1
            turn = (9.8 * sin - cos * push) / (2 / 3 - cos * cos / 22)
            return jnp.array([state[1], push - turn * cos / 22, state[3], turn])

        def open_loop_dynamics(self, state, time):
            return self.rates(state, 0.0)

        def control_jacobian(self, state, time):
            return (self.rates(state, 1.0) - self.rates(state, 0.0))[:, None]

        def disturbance_jacobian(self, state, time):
            return jnp.zeros((4, 1))

    start = time.process_time()
    force, none = (hj.sets.Box(jnp.array([-most]), jnp.array([most])) for most in (10.0, 0.0))
    grid = hj.Grid.from_lattice_parameters_and_boundary_conditions(
        hj.sets.Box(-REACH, REACH), (21,) * 4
    )
    clearance = (1 - jnp.abs(grid.states[..., ::2]) / cartpole.LIMITS).min(axis=-1)
    settings = hj.SolverSettings.with_accuracy(
        "very_high", hamiltonian_postprocessor=hj.solver.backwards_reachable_tube
    )
    pole = Pole("max", "min", force, none)
    hj.step(settings, pole, grid, 0.0, clearance, -3.0, progress_bar=False).block_until_ready()
    return time.process_time() - start


def main():
    start = time.process_time()
    shield = sk.wrap(gym.make("CartPole-v1"), [Avoid(cartpole.step, cartpole.cost)]).shield
    built = time.process_time() - start
    states = (BOX * np.random.default_rng(0).uniform(-1, 1, (4000, 4))).astype(np.float32)
    allowed = shield.mask(states).any(axis=1)
    values = grid_values()
    claimed = interpolated(values, states.astype(float), REACH) <= 0
    recoverable = recovered(values, states.astype(float))
    peer = peer_seconds()
    rows = [
        ["States that the grid calls safe", f"{claimed.mean():.1%}", ""],
        ["States that the grid's policy really saves", f"{recoverable.mean():.1%}", ""],
        ["Of those saved, `Avoid` allows", f"{allowed[recoverable].mean():.1%}", "≥ 95%"],
        ["Of those called safe, `Avoid` allows", f"{allowed[claimed].mean():.1%}", ""],
        ["CPU seconds to build `Avoid`", f"{built:.1f}", ""],
        ["CPU seconds for hj_reachability", f"{peer:.0f}", ""],
        ["How many times quicker `Avoid` is", f"{peer / built:.1f}", "≥ 5"],
    ]
    print(table(["Measure", "Figure", "Target"], rows))


if __name__ == "__main__":
    main()
